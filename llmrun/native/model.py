"""A model's weights, loaded onto their devices."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from llmrun.errors import ArgumentError, ModelError
from llmrun.layout import Layout
from llmrun.native.library import initialise, llama
from llmrun.native.log import recording
from llmrun.native.model_params import owned
from llmrun.native.vocabulary import Vocabulary
from llmrun.params import ModelParams

_ALLOCATION_FAILURE = re.compile(r"out of memory|(unable|failed) to allocate|insufficient memory", re.IGNORECASE)


def memory_advice(reason: str) -> str:
    if not _ALLOCATION_FAILURE.search(reason):
        return ""
    return (
        " It doesn't fit. Try a shorter context (-c), -ctk q8_0 -ctv q8_0, fewer layers on the GPU (-ngl), "
        "a smaller quant, or another worker (--rpc)."
    )


class NativeModel:
    def __init__(self, path: Path, params: ModelParams, layout: Layout, lora: Sequence[Path] = ()) -> None:
        with recording() as log:
            initialise()
            c_params = owned(params, layout)
            self.pointer: int = llama.llama_model_load_from_file(os.fsencode(path), c_params.struct)
        if not self.pointer:
            advice = memory_advice(log.reason) or " If the file is damaged, fetch it again."
            raise ModelError(f"llama.cpp can't load {path}: {log.reason}.{advice}")
        self.log = log.text
        _check_overrides_were_used(params, self.log)
        if llama.llama_model_has_encoder(self.pointer) or llama.llama_model_is_diffusion(self.pointer):
            raise ModelError(f"{path} is an encoder or diffusion model. llmrun runs models that write token by token.")

        self.vocabulary = Vocabulary(self.pointer)
        self.trained_context: int = llama.llama_model_n_ctx_train(self.pointer)
        self.window: int = llama.llama_model_n_swa(self.pointer)
        self.recurrent: bool = llama.llama_model_is_recurrent(self.pointer) or llama.llama_model_is_hybrid(self.pointer)
        self.adapters = [self._adapter(each) for each in lora]

    def _adapter(self, path: Path) -> object:
        with recording() as log:
            adapter = llama.llama_adapter_lora_init(self.pointer, os.fsencode(path))
        if not adapter:
            raise ModelError(
                f"{path} is not a LoRA adapter for this model: {log.reason}. Use one made for it, as GGUF."
            )
        return adapter


def _check_overrides_were_used(params: ModelParams, log: str) -> None:
    used = re.findall(r"Using metadata override \(.*?\) '(.*?)' = ", log)
    for key, value in params.metadata_overrides:
        if key not in used:
            raise ArgumentError(
                f"llama.cpp ignored the metadata override {key}={value!r}: this model has no such key, or its value "
                f"is not of type {type(value).__name__}. Correct it, or leave it out."
            )
