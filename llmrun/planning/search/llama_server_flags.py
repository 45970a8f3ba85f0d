"""Spells a plan as the flags that make llama-server place the model in the same way."""

from collections.abc import Sequence

from llmrun.config.context_params import context_params_of
from llmrun.config.load_options import LoadOptions
from llmrun.config.rope import ROPE_OPTIONS, given_rope_options
from llmrun.types.devices import Device
from llmrun.types.layout import Layout
from llmrun.types.moe_cache import may_cache_experts


def llama_server_flags(options: LoadOptions, layout: Layout, devices: Sequence[Device]) -> tuple[str, ...]:
    """Returns the flags, or none where llama-server can't do it: it has no paired workers, and refuses CPU in -dev."""
    if any(device.kind == "cpu" or device.is_paired for device in layout.devices):
        return ()
    workers = list(dict.fromkeys(device.worker for device in layout.devices if device.worker))
    remote = [device for worker in workers for device in devices if device.worker == worker]

    def device_name(device: Device) -> str:
        return f"RPC{remote.index(device)}" if device.worker else device.name

    def buffer_name(device: Device) -> str:
        return f"RPC{device.index}[{device.worker.name}]" if device.worker else device.name

    context_params = context_params_of(options, options.context or 0)
    split_mode = options.params.split_mode
    flags = {  # one with an empty value is left out
        "--rpc": ",".join(worker.name for worker in workers),
        "-dev": ",".join(map(device_name, layout.devices)) or "none",
        "-ngl": "all" if layout.gpu_layers in (None, -1) else str(layout.gpu_layers),
        "-ts": ",".join(f"{share:g}" for share in layout.shares) if len(layout.devices) > 1 else "",
        "-sm": split_mode if split_mode in ("row", "tensor") else "",
        "-ot": ",".join(f"{pattern}={buffer_name(device)}" for pattern, device in layout.overrides),
        "-c": str(context_params.context),
        "-ub": str(context_params.ubatch_size),
        "-b": str(options.batch_size or ""),
        "-np": str(context_params.parallel),
        "-t": str(options.threads or ""),
        "-tb": str(options.threads_batch or ""),
        "-fa": _unless_default(context_params.flash_attention, "auto"),
        "-ctk": _unless_default(context_params.cache_type_k, "f16"),
        "-ctv": _unless_default(context_params.cache_type_v, "f16"),
        **{ROPE_OPTIONS[name].flags[0].names[0]: str(value) for name, value in given_rope_options(options).items()},
        "--moe-cache-mib": str(options.moe_cache_mib or "") if may_cache_experts(layout) else "",
        "--load-mode": _unless_default(options.params.load_mode, "auto"),
        "--lora": ",".join(map(str, options.lora)),
        "--fit": "off",
    }
    words = []
    for flag, value in flags.items():
        if value:
            words += [flag, value]
    if options.params.repack is False:
        words.append("--no-repack")
    return (*words, "--kv-unified")


def _unless_default(value: str, default: str) -> str:
    return "" if value == default else value
