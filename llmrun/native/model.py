"""Wraps a `llama_model`: the weights, loaded onto their devices."""

import functools
import os
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from llmrun.config.heads import Head
from llmrun.config.model_params import ModelParams
from llmrun.config.placement_checks import MetadataValue
from llmrun.errors import ArgumentError, ModelError
from llmrun.native.hidden_rows import HiddenRows
from llmrun.native.library import initialise, llama
from llmrun.native.load_errors import model_load_error
from llmrun.native.log import recording
from llmrun.native.model_params import owned
from llmrun.native.vocabulary import Vocabulary
from llmrun.types.layout import Layout

_MROPE_SECTIONS = 4


class NativeModel:
    """Owns a `llama_model` and its LoRA adapters. A `dry` one allocates no memory, and can't compute.

    `head` is the draft head that will be used, which `head_model.py` loads. With `is_head`, the file is that head's.
    """

    def __init__(
        self,
        path: Path,
        params: ModelParams,
        layout: Layout,
        lora: Sequence[Path] = (),
        dry: bool = False,
        pooling: int = 0,
        head: Head | None = None,
        is_head: bool = False,
    ) -> None:
        self.head: Head | None = None  # is set if its contexts are a head's
        self.hidden_rows: HiddenRows | None = None  # that its contexts give out
        self.layout = layout
        self.pooling = pooling  # llama.cpp's kind of pooling, or 0 for a model that writes text
        with recording() as log:
            initialise()
            c_params = owned(params, layout)
            c_params.struct.no_alloc = dry
            c_params.struct.load_mtp = is_head or bool(head and not head.path)
            self.pointer: int = self._load(path, c_params.struct)
        if not self.pointer:
            raise model_load_error(path, log, layout)
        self.log = log.text
        if not dry:
            _check_overrides_were_used(params, self.log)
        has_encoder = llama.llama_model_has_encoder(self.pointer) and not is_head
        if has_encoder or llama.llama_model_is_diffusion(self.pointer):
            raise ModelError(f"{path} is an encoder or diffusion model. llmrun runs models that write token by token.")

        self.architecture = _logged("arch", self.log)
        self.vocabulary_size: int = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(self.pointer))
        self.width: int = llama.llama_model_n_embd(self.pointer)
        self.input_width: int = llama.llama_model_n_embd_inp(self.pointer)  # of a span's rows of embeddings
        self.output_width: int = llama.llama_model_n_embd_out(self.pointer)  # of hidden and pooled rows
        self.window = int(_logged("n_swa", self.log))  # 0 without sliding-window attention
        # llama.cpp hides the window of a model that also folds its past into compressed rows, as DeepSeek V4 does.
        # Each sequence of such a model has a whole cache to itself, and a state that can't be rewound.
        self.shares_cells: bool = self.window == llama.llama_model_n_swa(self.pointer)
        has_states = llama.llama_model_is_recurrent(self.pointer) or llama.llama_model_is_hybrid(self.pointer)
        self.recurrent: bool = has_states or not self.shares_cells
        rope_type = llama.llama_model_rope_type(self.pointer)
        has_mrope = rope_type in (llama.LLAMA_ROPE_TYPE_MROPE, llama.LLAMA_ROPE_TYPE_IMROPE)
        self.position_sections = _MROPE_SECTIONS if has_mrope else 1  # the numbers that make up one position
        self.adapters = [self._load_adapter(each) for each in lora]

    @functools.cached_property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary(self.pointer)

    @property
    def windowed_blocks(self) -> list[bool]:
        """Tells for each block whether its attention has a sliding window."""
        flags = dict(re.findall(r"layer +(\d+) assigned to device .*is_swa = (\d)", self.log))
        return [flag == "1" for flag in flags.values()][:-1]  # the last is the output layer

    @property
    def mask_token(self) -> int:
        """Returns the token that stands for an unknown one in a DFlash head's input, or -1."""
        return int(llama.llama_vocab_mask(llama.llama_model_get_vocab(self.pointer)))

    def close(self) -> None:
        """Frees the weights. The model's contexts must have been closed first."""
        llama.llama_model_free(self.pointer)

    def _load(self, path: Path, struct: Any) -> int:
        return llama.llama_model_load_from_file(os.fsencode(path), struct) or 0

    def _load_adapter(self, path: Path) -> object:
        with recording() as log:
            adapter = llama.llama_adapter_lora_init(self.pointer, os.fsencode(path))
        if not adapter:
            raise ModelError(
                f"{path} is not a LoRA adapter for this model: {log.reason}. Use one made for it, as GGUF."
            )
        return adapter


def without_tokenizer(params: ModelParams, architecture: str, vocabulary_size: int) -> ModelParams:
    """Returns parameters for a dry load that doesn't build the tokenizer, which would take most of its time."""
    overrides: dict[str, MetadataValue] = {
        "tokenizer.ggml.model": "none",
        f"{architecture}.vocab_size": vocabulary_size,
    }
    return replace(params, metadata_overrides=tuple((dict(params.metadata_overrides) | overrides).items()))


def _logged(name: str, log: str) -> str:
    """Returns one of the hyperparameters that llama.cpp lists in a load's log."""
    return str(re.findall(rf"^print_info: {name} += (.*)$", log, re.MULTILINE)[0])


def _check_overrides_were_used(params: ModelParams, log: str) -> None:
    """llama.cpp silently skips an override whose key it never reads, so only the log tells."""
    used = re.findall(r"Using metadata override \(.*?\) '(.*?)' = ", log)
    for key, value in params.metadata_overrides:
        if key not in used:
            raise ArgumentError(
                f"llama.cpp ignored the metadata override {key}={value!r}: this model has no such key, or its value "
                f"is not of type {type(value).__name__}. Correct it, or leave it out."
            )
