"""The flags that make llama-server place a model the same way."""

from collections.abc import Sequence

from llmrun.config.context_params import context_params_of
from llmrun.config.load_options import LoadOptions
from llmrun.types.devices import Device
from llmrun.types.layout import Layout


def llama_server_flags(options: LoadOptions, layout: Layout, found: Sequence[Device]) -> tuple[str, ...]:
    """None where it can't: it has no paired workers, and refuses the CPU among its devices."""
    if any(device.kind == "cpu" or device.is_paired for device in layout.devices):
        return ()
    workers = list(dict.fromkeys(device.worker for device in layout.devices if device.worker))
    remote = [device for worker in workers for device in found if device.worker == worker]

    def name(device: Device) -> str:
        return f"RPC{remote.index(device)}" if device.worker else device.name

    def buffer(device: Device) -> str:
        return f"RPC{device.index}[{device.worker.name}]" if device.worker else device.name

    shape, params = context_params_of(options, options.context or 0), options.params
    flags = {
        "--rpc": ",".join(worker.name for worker in workers),
        "-dev": ",".join(map(name, layout.devices)) or "none",
        "-ngl": "all" if layout.gpu_layers in (None, -1) else str(layout.gpu_layers),
        "-ts": ",".join(f"{share:g}" for share in layout.shares) if len(layout.devices) > 1 else "",
        "-sm": params.split_mode * (params.split_mode in ("row", "tensor")),
        "-ot": ",".join(f"{pattern}={buffer(device)}" for pattern, device in layout.overrides),
        "-c": str(shape.context),
        "-ub": str(shape.ubatch_size),
        "-b": str(options.batch_size or ""),
        "-np": str(shape.parallel),
        "-t": str(options.threads or ""),
        "-fa": shape.flash_attention * (shape.flash_attention != "auto"),
        "-ctk": shape.cache_type_k * (shape.cache_type_k != "f16"),
        "-ctv": shape.cache_type_v * (shape.cache_type_v != "f16"),
        "--lora": ",".join(map(str, options.lora)),
        "--fit": "off",
    }
    return (*(word for flag, value in flags.items() if value for word in (flag, value)), "--kv-unified")
