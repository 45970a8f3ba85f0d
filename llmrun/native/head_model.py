"""Loads a draft head beside its model, and tells both which hidden states pass between them."""

import copy

from llmrun.config.heads import Head, HeadKind
from llmrun.config.model_params import ModelParams
from llmrun.errors import ModelError
from llmrun.native.hidden_rows import HiddenRows
from llmrun.native.library import llama
from llmrun.native.load_log import last_block_device
from llmrun.native.model import NativeModel, without_tokenizer
from llmrun.types.layout import Layout


def load_head(target: NativeModel, head: Head, params: ModelParams, dry: bool = False) -> NativeModel:
    """Returns the model from which the head's context is made. Contexts made of `target` from now on feed it.

    A head in a file of its own goes on the device of the model's last block. One in the model's file is there already,
    if `target` was loaded with it, and the result then shares the target's pointer.
    """
    if head.path:
        own_params = ModelParams(load_mode="none" if dry else params.load_mode, repack=params.repack)
        if dry:
            own_params = without_tokenizer(own_params, head.architecture, target.vocabulary_size)
        device = last_block_device(target.log, target.layout)
        layout = Layout((device,), (), None, ()) if device else Layout((), (), 0, ())
        model = NativeModel(head.path, own_params, layout, dry=dry, head=head, is_head=True)
    else:
        model = copy.copy(target)
        model.log = ""
        model.adapters = []
    target.hidden_rows = _rows_for(head, model, target)

    # A head's context keeps every cell in one pool, and has none of its model's recurrent states.
    model.head = head
    model.window = 0
    model.recurrent = False
    model.shares_cells = True
    if head.kind is HeadKind.DFLASH:
        model.hidden_rows = None
    else:
        model.hidden_rows = HiddenRows([None], model.output_width, only_outputs=True)
    model.input_width = len(target.hidden_rows.sources) * target.hidden_rows.width
    return model


def _rows_for(head: Head, model: NativeModel, target: NativeModel) -> HiddenRows:
    """Returns the rows that the head reads. Raises ModelError where llama.cpp would abort on a mismatch."""
    blocks = llama.llama_model_n_layer(target.pointer)
    if head.kind in (HeadKind.MTP, HeadKind.ASSISTANT):
        rows = HiddenRows([None], target.output_width, only_outputs=head.kind is HeadKind.ASSISTANT)
        is_match = model.output_width == target.output_width
    else:
        count = llama.llama_model_target_layer_ids_n(model.pointer)
        wanted = llama.llama_model_target_layer_ids(model.pointer)[:count]
        rows = HiddenRows(wanted, target.width)
        is_match = count > 0 and all(0 <= block <= blocks for block in wanted)
        if head.kind is HeadKind.EAGLE3:
            rows = rows._replace(sources=[None if block == blocks else block for block in wanted])
    if not is_match or model.vocabulary_size != target.vocabulary_size:
        raise ModelError(f"The {head} was made for a model of another shape. Take one made for this model.")
    return rows
