"""Places a draft model. It goes first, before its target, and whole, on this machine's best device that has room."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from llmrun.config.context_params import context_params_of
from llmrun.config.load_options import LoadOptions
from llmrun.config.model_params import ModelParams
from llmrun.config.units import size
from llmrun.errors import ModelError
from llmrun.native.dry_run import DryModel
from llmrun.planning.search.topology import Node
from llmrun.store.gguf_header import Header
from llmrun.types.devices import CPU, Device, find
from llmrun.types.layout import resolve
from llmrun.types.plans import Draft

# A small model's KV cache is nearly as large as a big one's, and longer requests still have n-gram speculation.
_DEFAULT_CONTEXT = 8192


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
        draft_options = replace(options, params=params, context=context, lora=(), draft_tokens=0, draft_model=None)
        with DryModel(header, params, resolve(params, devices, None, header.is_tied), cpu) as dry:
            needed = dry.footprint(context_params_of(draft_options, context, dry.model)).devices
        if all(each.used_bytes <= nodes[each.name].limit_bytes for each in needed):
            return Draft(device.name, draft_options, needed)
    raise ModelError(
        f"The draft model doesn't fit: it needs {size(needed[0].used_bytes)}, and {CPU} has "
        f"{size(nodes[CPU].limit_bytes)}. Take a smaller one or a shorter --draft-context, or leave out -md."
    )


def _allowed_gpus(params: ModelParams, devices: Sequence[Device]) -> list[Device]:
    """Returns this machine's GPUs that the target's options leave open."""
    if params.devices == ():  # -dev none
        return []
    named = [find(name, devices) for name in params.devices or dict(params.layers)]
    # Naming workers alone says nothing about this machine's devices.
    allowed = [each for each in named if not each.worker] or [each for each in devices if each.default]
    return [each for each in allowed if each.kind in ("gpu", "igpu")]
