"""Places a draft model. It goes first, before its target, and whole, on this machine's best device that has room."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace

from llmrun.config.context_params import context_params_of
from llmrun.config.load_options import LoadOptions, without_model_options
from llmrun.config.model_params import ModelParams
from llmrun.config.sequences import Sequences, most_sequences
from llmrun.config.units import size
from llmrun.errors import ModelError
from llmrun.native.dry_run import DryModel
from llmrun.planning.search.sequence_count import last_that, sequences_take_memory
from llmrun.planning.search.topology import Node
from llmrun.store.gguf_header import Header
from llmrun.types.devices import CPU, Device, find
from llmrun.types.layout import resolve
from llmrun.types.plans import Draft, Plan

# A small model's KV cache is nearly as large as a big one's, and longer requests still have n-gram speculation.
_DEFAULT_CONTEXT = 8192
_FEWEST_SEQUENCES = Sequences(1, 2)  # one request drafts at a time, and has a checkpoint to go back to


def place_draft(header: Header, options: LoadOptions, devices: Sequence[Device], nodes: Mapping[str, Node]) -> Draft:
    """Returns the draft on the largest GPU that holds it, or else on the CPU. Raises ModelError if it fits nowhere."""
    context_limits = (
        options.draft_context or _DEFAULT_CONTEXT,
        options.context,
        header.of_architecture("context_length"),
    )
    context = min(limit for limit in context_limits if limit)
    gpus = sorted(_allowed_gpus(options.params, devices), key=lambda each: -nodes[each.name].limit_bytes)
    cpu = find(CPU, devices)
    for device in (*gpus, cpu):
        params = ModelParams(devices=() if device is cpu else (device.name,))
        draft_options = replace(
            without_model_options(options), params=params, context=context, draft_tokens=0, draft_model=None
        )
        with _dry_model(header, params, devices) as dry:
            sequences = _FEWEST_SEQUENCES if sequences_take_memory(dry.model) else most_sequences(options)
            needed = dry.footprint(context_params_of(draft_options, context, dry.model, sequences)).devices
        if all(each.used_bytes <= nodes[each.name].limit_bytes for each in needed):
            return Draft(device.name, draft_options, needed, sequences)
    raise ModelError(
        f"The draft model doesn't fit: it needs {size(needed[0].used_bytes)}, and {CPU} has "
        f"{size(nodes[CPU].limit_bytes)}. Take a smaller one or a shorter --draft-context, or leave out -md."
    )


def with_more_sequences(draft: Draft, header: Header, devices: Sequence[Device], target: Plan) -> Draft:
    """Returns the draft with up to as many sequences as its target, in the memory that the target's plan leaves over.

    The plan's devices must include the draft as it is.
    """
    totals = range(draft.sequences.total + 1, target.parallel + target.spare_sequences + 1)
    if not totals:
        return draft
    left_bytes = {each.name: each.budget_bytes - each.used_bytes for each in target.devices}
    room_bytes = {each.name: each.used_bytes + left_bytes[each.name] for each in draft.devices}
    with _dry_model(header, draft.options.params, devices) as dry:

        @functools.cache
        def grown(total: int) -> Draft:
            sequences = Sequences(min(target.parallel, total - 1), total)
            params = context_params_of(draft.options, draft.options.context or 0, dry.model, sequences)
            return replace(draft, devices=dry.footprint(params).devices, sequences=sequences)

        def fits(total: int) -> bool:
            return all(each.used_bytes <= room_bytes[each.name] for each in grown(total).devices)

        most = last_that(fits, totals)
        return grown(most) if most else draft


def _dry_model(header: Header, params: ModelParams, devices: Sequence[Device]) -> DryModel:
    return DryModel(header, params, resolve(params, devices, None, header.is_tied), find(CPU, devices))


def _allowed_gpus(params: ModelParams, devices: Sequence[Device]) -> list[Device]:
    """Returns this machine's GPUs that the target's options leave open."""
    if params.devices == ():  # -dev none
        return []
    named = [find(name, devices) for name in params.devices or dict(params.layers)]
    # Naming workers alone says nothing about this machine's devices.
    allowed = [each for each in named if not each.worker] or [each for each in devices if each.default]
    return [each for each in allowed if each.kind in ("gpu", "igpu")]
