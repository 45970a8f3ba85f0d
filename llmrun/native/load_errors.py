"""Explains why llama.cpp refused a model or a context. It gives no error codes, so the cause is read from its log."""

import re
from pathlib import Path

from llmrun.errors import ModelError, OutOfMemoryError
from llmrun.native.devices import names_in_log
from llmrun.native.log import Transcript
from llmrun.types.devices import CPU
from llmrun.types.layout import Layout

_UNKNOWN = (
    "which this version doesn't know. The model is newer than llmrun's llama.cpp, or was made for another program. "
    "Update llmrun, or take another model or GGUF."
)
# These are llama.cpp's words for a cause, and ours. The group of a pattern fills the braces.
_CAUSES = {
    r"(?:unknown|unsupported) model architecture: '(.+)'": "has the architecture '{}', " + _UNKNOWN,
    r"has invalid ggml type (\d+)": "has a tensor type, number {}, " + _UNKNOWN,
    r"unknown pre-tokenizer type: '(.*)'": "has the pre-tokenizer '{}', " + _UNKNOWN,
    r"unknown tokenizer: '(.*)'": "has the tokenizer '{}', " + _UNKNOWN,
    r"of type (\d+) \([^)]*REMOVED": (
        "has a tensor type, number {}, which llama.cpp has dropped, or which only a fork of it reads. "
        "Take another quant, such as Q4_0 or Q4_K_M."
    ),
    r"tensor '(.*)' data is not within the file bounds": (
        "is truncated: it ends inside the tensor {}. The download was probably cut short; fetch it again."
    ),
}


def model_load_error(path: Path, log: Transcript, layout: Layout) -> ModelError:
    """Explains a failed load of a model's file. Only a file that ends too soon is to be fetched again."""
    errors = "".join(log.errors)
    for pattern, cause in _CAUSES.items():
        if match := re.search(pattern, errors):
            return ModelError(f"llama.cpp can't load {path}: it {cause.format(match[1])}")
    advice = (
        "Unless that names an option of yours, the file was made for a newer llama.cpp or for another program. "
        "Update llmrun, or take another GGUF of the model."
    )
    return load_error(f"llama.cpp can't load {path}", log, layout, advice)


def load_error(what: str, log: Transcript, layout: Layout, advice: str) -> ModelError:
    """Explains a failed load from its log. The advice is for causes other than a lack of memory."""
    errors = "".join(log.errors)
    if not OutOfMemoryError.SIGNS.search(errors):
        return ModelError(f"{what}: {log.reason}. {advice}")
    full = next((each.name for each in layout.devices if f" {names_in_log(each)[1]} buffer" in errors), CPU)
    return OutOfMemoryError(
        f"{what}: {full} ran out of memory. Try a shorter context (-c), -ctk q8_0 -ctv q8_0, a lower cap "
        f"(--memory {full}=SIZE), a smaller quant, or another worker.",
        full,
    )
