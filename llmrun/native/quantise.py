"""Runs llama.cpp's quantiser on a GGUF file."""

import ctypes
import os
import re
from collections.abc import Callable
from pathlib import Path

from llmrun.errors import ModelError
from llmrun.native.library import initialise, llama
from llmrun.native.log import listening, recording


def quantise(source: Path, target: Path, quant: str, on_progress: Callable[[float], None]) -> None:
    """Writes `source` to `target` at that quant. `on_progress` gets the share of the tensors that is done."""

    def read_progress(text: str) -> None:
        if match := re.match(r"\[ *(\d+)/ *(\d+)\]", text):
            on_progress(int(match[1]) / int(match[2]))

    params = llama.llama_model_quantize_default_params()
    params.ftype = llama.LLAMA_FTYPE_ALL_F32 if quant == "F32" else getattr(llama, f"LLAMA_FTYPE_MOSTLY_{quant}")
    with listening(read_progress), recording() as log:
        initialise()
        failed = llama.llama_model_quantize(os.fsencode(source), os.fsencode(target), ctypes.byref(params))
    if failed:
        raise ModelError(f"Quantising to {quant} failed: {log.reason}. Check the free space in {target.parent}.")
