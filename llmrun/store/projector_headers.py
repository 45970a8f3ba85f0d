"""This module reads from a projector's header which model it suits, and what memory its encoder needs."""

from llmrun.config.projector import Projector
from llmrun.store.gguf_header import Header

# These types scale with the image. Each has the patches along a token's side, and libmtmd's most tokens for an image.
_RESIZABLE = {
    **dict.fromkeys(("qwen2vl_merger", "qwen2.5vl_merger", "qwen3vl_merger", "qwen2.5o"), (2, 4096)),
    **dict.fromkeys(("glm4v", "glm5v", "kimik25"), (2, 4096)),
    **dict.fromkeys(("pixtral", "kimivl"), (2, 1024)),
    "gemma4v": (3, 1120),
    "gemma4uv": (1, 1120),
}
_NON_CAUSAL = ("gemma3", "gemma4v", "gemma4uv", "sensenova_u1", "deepseek4v")
_CAUSAL_GEMMA4_WIDTHS = (1536, 2560)  # of E2B and E4B
_GEMMA3_MERGE = 4  # its files don't state it
# LLaVA's and MiniCPM's own converters wrote these types, with another number than the model's width.
_WITHOUT_WIDTH = ("ldp", "ldpv2", "resampler", "adapter")
# The start of the architectures that a type is made for. Other families have models of the same widths.
_FAMILIES = {
    **dict.fromkeys(("qwen2vl_merger", "qwen2.5vl_merger"), ("qwen2vl", "llama")),
    "qwen3vl_merger": ("qwen3vl", "qwen35", "qwen4"),
    "gemma3": ("gemma3",),
    **dict.fromkeys(("gemma4v", "gemma4uv"), ("gemma4",)),
    "pixtral": ("llama", "mistral"),
}
_FLOAT_BYTES = 4
_LIVE_ROWS = 5  # of the encoder's width, for each patch, beside the feed-forward layer's


def is_projector(header: Header) -> bool:
    return header.metadata.get("general.type") == "mmproj" or header.metadata.get("general.architecture") == "clip"


def why_unsuitable(header: Header, model: Header) -> str | None:
    """Returns why the file can't be the model's projector, as the rest of a sentence about it, or None."""
    if not is_projector(header):
        return "is not a projector (mmproj)"
    if not header.metadata.get("clip.has_vision_encoder"):
        return "has no encoder for images, and llmrun takes no audio"
    width = _width_of(header)
    model_width = model.of_architecture("embedding_length")
    if width and width != model_width:
        return f"is a projector for a model of width {width}, and {model.path.name} has width {model_width}"
    layers = len({name.split(".")[2] for name in header.tensor_names if name.startswith("v.deepstack.")})
    model_layers = model.of_architecture("n_deepstack_layers") or 0
    if _type_of(header) == "qwen3vl_merger" and layers != model_layers:  # as between Qwen3-VL and Qwen3.5
        return f"is a projector for a model with {layers} DeepStack layers, and {model.path.name} has {model_layers}"
    return None


def why_foreign(header: Header, model: Header) -> str | None:
    """Does what `why_unsuitable` does, for a projector that is usually made for another family of models."""
    architecture = str(model.metadata.get("general.architecture"))
    if architecture.startswith(_FAMILIES.get(_type_of(header), "")):
        return None
    return f"is a projector of type {_type_of(header)}, and {model.path.name} is a {architecture} model"


def projector_of(header: Header) -> Projector:
    """Describes a projector that `why_unsuitable` has passed. libmtmd can size one only by loading it."""
    kind = _type_of(header)
    patch_pixels = max(1, _number(header, "patch_size")) ** 2
    if kind in _RESIZABLE:
        merge, most_tokens = _RESIZABLE[kind]
        patches = most_tokens * merge**2
    else:
        merge = _number(header, "projector.scale_factor") or (_GEMMA3_MERGE if kind == "gemma3" else 1)
        patches = _number(header, "image_size") ** 2 // patch_pixels
    patches = _number(header, "image_max_pixels") // patch_pixels or patches
    floats = 3 * patch_pixels + _LIVE_ROWS * _number(header, "embedding_length")
    floats += _number(header, "feed_forward_length") * (2 if "v.blk.0.ffn_gate.weight" in header.tensor_bytes else 1)
    is_small_gemma4 = kind == "gemma4v" and _number(header, "projection_dim") in _CAUSAL_GEMMA4_WIDTHS
    return Projector(
        header.path,
        weights_bytes=sum(header.tensor_bytes.values()),
        compute_bytes=patches * floats * _FLOAT_BYTES,
        most_tokens=patches // merge**2,
        is_causal=kind not in _NON_CAUSAL or is_small_gemma4,
        is_resizable=kind in _RESIZABLE,
    )


def _width_of(header: Header) -> int:
    """Returns the width of the model that it is for, or 0 if the header doesn't tell."""
    if _type_of(header) == "mlp":  # LLaVA's, whose last layer tells
        return header.tensor_bytes.get("mm.2.bias", 0) // _FLOAT_BYTES
    return 0 if _type_of(header) in _WITHOUT_WIDTH else _number(header, "projection_dim")


def _type_of(header: Header) -> str:
    return str(header.metadata.get("clip.projector_type") or header.metadata.get("clip.vision.projector_type"))


def _number(header: Header, key: str) -> int:
    value = header.metadata.get(f"clip.vision.{key}")
    return value if isinstance(value, int) else 0
