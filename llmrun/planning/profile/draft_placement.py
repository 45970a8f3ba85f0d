"""Places a draft model, before its target: all of it on this machine's best device that has room."""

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

# A small model's KV is nearly as large as a big one's, and longer requests still have lookup.
_CONTEXT = 8192


def place_draft(header: Header, options: LoadOptions, found: Sequence[Device], nodes: Mapping[str, Node]) -> Draft:
    context = min(
        filter(None, (options.draft_context or _CONTEXT, options.context, header.of_architecture("context_length")))
    )
    named = [find(name, found) for name in options.params.devices or dict(options.params.layers)]
    # Naming workers alone says nothing about this machine's devices.
    local = [each for each in named if not each.worker] or [each for each in found if each.default]
    gpus = [each for each in local if each.kind in ("gpu", "igpu") and options.params.devices != ()]
    cpu = find(CPU, found)
    for device in (*sorted(gpus, key=lambda each: -nodes[each.name].limit_bytes), cpu):
        params = ModelParams(devices=() if device is cpu else (device.name,))
        own = replace(options, params=params, context=context, lora=(), draft_tokens=0, draft_model=None)
        with DryModel(header, params, resolve(params, found, None, header.is_tied), cpu) as dry:
            devices = dry.footprint(context_params_of(own, context, dry.model)).devices
        if all(each.used_bytes <= nodes[each.name].limit_bytes for each in devices):
            return Draft(device.name, own, devices)
    raise ModelError(
        f"The draft model doesn't fit: it needs {size(devices[0].used_bytes)}, and {CPU} has "
        f"{size(nodes[CPU].limit_bytes)}. Take a smaller one or a shorter --draft-context, or leave out -md."
    )
