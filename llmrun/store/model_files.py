"""This module picks the models out of a repository's files, by names and sizes alone, and finds the one for a tag.

Publishers put companions beside a model: projectors, drafter heads and importance matrices. Their names follow no
standard, and a whole model may have MTP or DSpark in its own name. So a word counts against a file only where the
repository has files with fewer such words.
"""

import re
import statistics
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from llmrun.store.gguf_header import shard_names, stem_of
from llmrun.store.quants import is_floats, named_quant, quant_of, quant_rank

_HEADS = r"mtp|nextn|eagle3?|dflash\d?|dspark"
# llama.cpp's converter gives these names to what is never a model.
_NEVER_A_MODEL = re.compile(r"(?i:mmproj)|^(mtp|eagle3|dflash|dspark|ple|no-ple)-")
# These mark a companion: a folder for them, a prefix, or a word anywhere in the file's name.
_COMPANION_FOLDER = re.compile(rf"{_HEADS}|draft(s|ers?)?|speculative|mmproj|imatrix|loras?", re.IGNORECASE)
_COMPANION_PREFIX = re.compile(r"(mtp|imatrix)[-_.]", re.IGNORECASE)
_COMPANION_WORD = re.compile(
    r"(?<![a-z])"
    r"(?:eagle3?|dflash|dspark|draft|drafter|assistant|mtp[-_](?:head|only)|projector|vocoder|tokenizer)(?![a-z])",
    re.IGNORECASE,
)
# These may mark a companion, or a whole model that has the thing built in. Only the size tells.
_DOUBTFUL_WORD = re.compile(
    r"(?:(?<!no)(?<!no[-_])mtp|(?<![a-z])(?:nextn|imatrix|lora|adapter|vision))(?![a-z])", re.IGNORECASE
)
# A head comes with its own copy of the embeddings, which are up to about 40% of a small model.
_MOST_COMPANION_SHARE = 0.6


@dataclass(frozen=True)
class ModelFiles:
    """One GGUF model among a repository's or a folder's files."""

    shards: tuple[str, ...]
    size_bytes: int

    @property
    def path(self) -> str:
        """Returns the first shard, which is the one to load."""
        return self.shards[0]

    @property
    def quant(self) -> str:
        return quant_of(self.path)


def gguf_models(sizes: Mapping[str, int]) -> dict[str, ModelFiles]:
    """Returns the models among these files by tag, with the one to take by default first.

    A model's tag is its quant. Where several have one quant, the plainest gets it, and the others go by their names.
    """
    by_quant: dict[str, ModelFiles] = {}
    variants: dict[str, ModelFiles] = {}
    for model in sorted(whole_models(sizes), key=lambda each: (_doubts(each.path), len(each.path), each.path)):
        plainest = by_quant.setdefault(model.quant, model)
        if _name_of(model.path) != _name_of(plainest.path):  # Otherwise it is the same model, whole or split.
            variants.setdefault(_name_of(model.path).upper(), model)
    ranked = sorted(by_quant.values(), key=lambda each: model_rank(each.path, each.size_bytes))
    return {each.quant: each for each in ranked} | {tag: each for tag, each in variants.items() if tag not in by_quant}


def whole_models(sizes: Mapping[str, int]) -> list[ModelFiles]:
    """Returns the GGUFs among these files that have all their shards and are no companions."""
    models = []
    for name in sizes:
        if name.lower().endswith(".gguf") and not _is_never_a_model(name):
            shards = shard_names(name)
            if name == shards[0] and all(shard in sizes for shard in shards):
                models.append(ModelFiles(tuple(shards), sum(sizes[shard] for shard in shards)))
    if not models:
        return []
    fewest_marks = min(_marks(each.path) for each in models)
    models = [each for each in models if _marks(each.path) == fewest_marks]
    plain = plainest_of(models)
    least_weights = _MOST_COMPANION_SHARE * statistics.median(map(_weight_count, plain))
    return [each for each in models if each in plain or _weight_count(each) > least_weights]


def plainest_of(models: list[ModelFiles]) -> list[ModelFiles]:
    """Returns those of the models whose names have the fewest words such as MTP."""
    fewest_doubts = min((_doubts(each.path) for each in models), default=0)
    return [each for each in models if _doubts(each.path) == fewest_doubts]


def model_rank(path: str, size_bytes: int) -> tuple[int, ...]:
    """Returns a key that sorts first the model to take by default."""
    quant = quant_of(path)
    return is_floats(quant), _doubts(path), *quant_rank(quant, size_bytes), len(path)


def matching_tag(wanted: str, paths: Mapping[str, str]) -> str | None:
    """Returns the tag that `:WANTED` means, given each tag's file with the best first, or None if it means none.

    As with llama.cpp's -hf, it may be any whole words of the path. So Q4_K_XL finds UD-Q4_K_XL, but F16 never BF16.
    """
    if wanted in paths:
        return wanted
    words = re.compile(rf"(^|[-./]){re.escape(wanted)}[-./]", re.IGNORECASE)
    return next((tag for tag, path in paths.items() if words.search(path)), None)


def may_be_companion(path: str) -> bool:
    """True if the path has any word that companions have."""
    return any(_marks(path)) or _doubts(path) > 0


def by_model_name(paths: Iterable[str]) -> list[list[str]]:
    """Groups the files of unrelated models, so that each model's quants and drafter heads are together."""
    groups: dict[str, list[str]] = {}
    for path in paths:
        groups.setdefault(model_name_of(path), []).append(path)
    return list(groups.values())


def model_name_of(path: str) -> str:
    """Returns the part of a file's name that all quants of a model and of its drafter heads have in common."""
    name = _name_of(path).upper().replace(named_quant(path), "")
    return re.sub(rf"{_HEADS}|[-_.]", "", name, flags=re.IGNORECASE)


def files_near(model: Path) -> dict[str, Path]:
    """Returns the files in the model's folder and in folders for companions there, by their relative paths.

    Publishers put a split model into a folder that is named after its quant, and its companions above that.
    """
    folders = [model.parent, *([model.parent.parent] if named_quant(f"{model.parent.name}/") else [])]
    paths = []
    for folder in folders:
        for path in _listed(folder):
            paths.append(path)
            if may_be_companion(f"{path.name}/file"):
                paths += _listed(path)
    return {path.relative_to(folders[-1]).as_posix(): path for path in paths}


def _listed(folder: Path) -> list[Path]:
    try:
        return sorted(folder.iterdir())
    except OSError:  # It is a file, or can't be read.
        return []


def _name_of(path: str) -> str:
    return stem_of(PurePosixPath(path).name)


def _is_never_a_model(path: str) -> bool:
    file = PurePosixPath(path).name
    # A model that was made with an importance matrix often says so in its name, but then names its quant too.
    is_importance_matrix = "imatrix" in file.lower() and not named_quant(file)
    return is_importance_matrix or bool(_NEVER_A_MODEL.search(file))


def _marks(path: str) -> tuple[int, bool]:
    """Returns the number of a companion's words and folders in a path, and whether it has the lesser sign, a prefix."""
    *folders, file = path.split("/")
    count = len(_COMPANION_WORD.findall(file)) + sum(1 for each in folders if _COMPANION_FOLDER.fullmatch(each))
    return count, bool(_COMPANION_PREFIX.match(file))


def _doubts(path: str) -> int:
    return len(_DOUBTFUL_WORD.findall(PurePosixPath(path).name))


def _weight_count(model: ModelFiles) -> float:
    """Estimates the number of weights from the bits that the quant names, and half a bit more for the scales."""
    digits = re.search(r"\d+", named_quant(model.path))
    bits = int(digits[0]) if digits else 8
    return 8 * model.size_bytes / (bits + 0.5)
