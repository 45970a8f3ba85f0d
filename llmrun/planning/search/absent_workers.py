"""What is left of a load's options when some workers are away. Pure."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from llmrun.config.load_options import LoadOptions
from llmrun.config.model_params import ModelParams, is_by_hand
from llmrun.types.devices import remote_devices
from llmrun.types.workers import Worker


def named_devices(params: ModelParams) -> Iterator[str]:
    yield from params.devices or ()
    yield from (name for name, _ in params.layers)
    yield from (name for _, name in params.tensor_overrides)


def is_of(device: str, workers: Collection[str]) -> bool:
    return device.partition("/")[0].casefold() in {name.casefold() for name in workers}


def with_lasting_names(options: LoadOptions, plain: Sequence[Worker]) -> LoadOptions:
    """RPC1 would be another device once the first worker has gone."""
    names = {alias.casefold(): each.name for each in remote_devices(plain) for alias in each.aliases}

    def lasting(name: str) -> str:
        return names.get(name.casefold(), name)

    params = options.params
    params = replace(
        params,
        devices=params.devices and tuple(map(lasting, params.devices)),
        layers=tuple((lasting(name), count) for name, count in params.layers),
        tensor_overrides=tuple((pattern, lasting(name)) for pattern, name in params.tensor_overrides),
        main_gpu=lasting(params.main_gpu) if isinstance(params.main_gpu, str) else params.main_gpu,
    )
    return replace(options, params=params, memory=tuple((lasting(name), cap) for name, cap in options.memory))


def is_spoilt(params: ModelParams, absent: Collection[str]) -> bool:
    """Whether it is a placement by hand that counts on one of them."""
    if not (is_by_hand(params) or params.layers):
        return False
    implied = params.rpc if params.devices is None and not params.layers else ()
    return any(is_of(name, absent) for name in (*named_devices(params), *implied))


def without(options: LoadOptions, absent: Collection[str]) -> LoadOptions | None:
    """A spoilt placement is left to the planner. None if no device of the user's list is left."""
    params = options.params
    devices = params.devices and tuple(name for name in params.devices if not is_of(name, absent))
    if params.devices and not devices:
        return None
    if is_spoilt(params, absent):
        by_hand = ("tensor_split", "layers", "gpu_layers", "split_mode", "main_gpu", "tensor_overrides")
        params = replace(params, **{name: getattr(ModelParams(), name) for name in by_hand})
    params = replace(params, devices=devices, rpc=tuple(name for name in params.rpc if name not in absent))
    return without_caps(replace(options, params=params), absent)


def without_caps(options: LoadOptions, workers: Collection[str]) -> LoadOptions:
    return replace(options, memory=tuple(each for each in options.memory if not is_of(each[0], workers)))
