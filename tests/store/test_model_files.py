"""The right file is taken from listings in the manner of real repositories. Sizes are in gigabytes."""

import pytest

from llmrun.store.model_files import gguf_models, matching_tag


def split(stem, count, gigabytes):
    return {f"{stem}-{number:05}-of-{count:05}.gguf": gigabytes / count for number in range(1, count + 1)}


def chosen(listing, wanted=None):
    models = gguf_models({name: int(gigabytes * 1e9) for name, gigabytes in listing.items()})
    tag = matching_tag(wanted, {tag: each.path for tag, each in models.items()}) if wanted else next(iter(models), None)
    return models[tag].path if tag else None


UNSLOTH = {
    **split("BF16/X-BF16", 2, 54),
    **split("UD-Q8_K_XL/X-UD-Q8_K_XL", 2, 35),
    "X-Q8_0.gguf": 29,
    "X-UD-Q4_K_XL.gguf": 17.6,
    "X-UD-Q4_K_M.gguf": 16.5,
    "X-UD-IQ2_M.gguf": 10,
    "MTP/mtp-X-shared-Q4_K_M.gguf": 1,
    "mmproj-F16.gguf": 1,
    "imatrix_unsloth.gguf": 0.01,
}
BARTOWSKI = {
    **split("Maker_X-f32.gguf/Maker_X-f32", 3, 108),
    "Maker_X-Q4_K_L.gguf": 17.5,
    "Maker_X-Q4_K_M.gguf": 16.5,
    "Maker_X-imatrix.gguf": 0.01,
    "mmproj-Maker_X-bf16.gguf": 1,
}
GGML_ORG = {"X-BF16.gguf": 54, "X-Q8_0.gguf": 29, "X-Q4_K.gguf": 16, "dflash-X-Q4_0.gguf": 1, "mtp-X-Q4_0.gguf": 1.7}
BUILT_IN_MTP = {"X-Q4_K_M.gguf": 16.5, "X-MTP-Q4_K_M.gguf": 16.8, "X-MTP-Q6_K.gguf": 22.4, "X-MTP-Q8_0.gguf": 3}


@pytest.mark.parametrize(
    ("listing", "wanted", "path"),
    [
        (UNSLOTH, None, "X-UD-Q4_K_M.gguf"),
        (UNSLOTH, "Q4_K_XL", "X-UD-Q4_K_XL.gguf"),
        (UNSLOTH, "Q8_K_XL", "UD-Q8_K_XL/X-UD-Q8_K_XL-00001-of-00002.gguf"),
        (UNSLOTH, "Q4_K", None),
        (UNSLOTH, "F16", None),
        (UNSLOTH | {"X-Q4_K_M.gguf": 16.6}, "Q4_K_M", "X-Q4_K_M.gguf"),
        (UNSLOTH | {"X-Q4_K_M.gguf": 16.6}, None, "X-Q4_K_M.gguf"),
        (BARTOWSKI, None, "Maker_X-Q4_K_M.gguf"),
        (BARTOWSKI, "F32", "Maker_X-f32.gguf/Maker_X-f32-00001-of-00003.gguf"),
        (BARTOWSKI, "BF16", None),
        (BARTOWSKI, "IMATRIX", None),
        (GGML_ORG, None, "X-Q4_K.gguf"),
        (GGML_ORG, "Q4_0", None),
        (BUILT_IN_MTP, None, "X-Q4_K_M.gguf"),
        (BUILT_IN_MTP, "MTP-Q4_K_M", "X-MTP-Q4_K_M.gguf"),
        (BUILT_IN_MTP, "Q6_K", "X-MTP-Q6_K.gguf"),
        (BUILT_IN_MTP, "Q8_0", None),
        ({"X-noMTP-Q8_0.gguf": 29, "X-MTP-Q8_0.gguf": 3}, "Q8_0", "X-noMTP-Q8_0.gguf"),
        ({"X-BF16.gguf": 54, "X-Imatrix-Q4_K_M.gguf": 16.5}, None, "X-Imatrix-Q4_K_M.gguf"),
        ({"X-Q8_0.gguf": 29, "X-Q4_K_M-00001-of-00002.gguf": 8}, None, "X-Q8_0.gguf"),
        ({"X-Q2_K.gguf": 10, "X-Q8_0.gguf": 29, "X-UD-IQ4_XS.gguf": 15}, None, "X-UD-IQ4_XS.gguf"),
        ({"X-IQ1_S.gguf": 6, "X-IQ3_M.gguf": 12, "X-F16.gguf": 54}, None, "X-IQ3_M.gguf"),
        ({"X-F32.gguf": 108, "X-F16.gguf": 54}, None, "X-F16.gguf"),
        ({"X-I-Compact.gguf": 17, "X-I-Quality.gguf": 23}, "I-COMPACT", "X-I-Compact.gguf"),
        ({"mtp-X-Q8_0.gguf": 3, "mmproj-F16.gguf": 1, "README.md": 0}, None, None),
    ],
)
def test_the_file_for_a_tag(listing, wanted, path):
    assert chosen(listing, wanted) == path


COMPANIONS = [
    *(f"{word}-{{}}-Q4_0" for word in ("mtp", "MTP", "eagle3", "dflash", "dspark", "draft", "mmproj", "imatrix")),
    *(f"{{}}-{word}-Q4_0" for word in ("mtp", "EAGLE3", "DFlash2", "dspark", "draft", "assistant", "mmproj", "LoRA")),
    *(f"{{}}-Q4_0-{word}" for word in ("MTP", "eagle3", "DFlash", "DSpark", "draft", "mmproj")),
    *(f"{word}/{{}}-Q4_0" for word in ("MTP", "eagle3", "dflash2", "dspark", "draft", "speculative")),
    "MTP/{}-Q4_0-MTP",
    "ple-{}-Q4_0",
]


@pytest.mark.parametrize("name", ["X", "X-MTP", "MTP-X", "X-DSpark", "X-DRAFT-0.6B", "Eagle-7B", "X-Assistant"])
def test_a_companion_is_never_taken_whatever_the_model_is_called(name):
    for companion in COMPANIONS:
        for quant, gigabytes in {"Q4_0": 15, "Q8_0": 29}.items():
            model = split(f"{quant}/{name}-{quant}", 3, gigabytes)
            listing = {f"{companion.format(name)}.gguf": 1.5, **model}
            assert chosen(listing) == chosen(listing, quant) == next(iter(model)), companion
            assert len(gguf_models(listing)) == 1, companion
