"""Rewrites a load's options for the case that some of its workers are absent."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from llmrun.config.load_options import LoadOptions
from llmrun.config.model_params import ModelParams, is_by_hand
from llmrun.types.devices import remote_devices
from llmrun.types.workers import Worker

_MANUAL_PLACEMENT_FIELDS = ("tensor_split", "layers", "gpu_layers", "split_mode", "main_gpu", "tensor_overrides")


def named_devices(params: ModelParams) -> Iterator[str]:
    """Yields every device name in `devices`, `layers` and `tensor_overrides`."""
    yield from params.devices or ()
    yield from (name for name, _ in params.layers)
    yield from (name for _, name in params.tensor_overrides)


def is_of(device: str, workers: Collection[str]) -> bool:
    """Returns whether a device name, such as `attic` or `attic/1`, belongs to one of these workers."""
    return device.partition("/")[0].casefold() in {name.casefold() for name in workers}


def with_lasting_names(options: LoadOptions, plain: Sequence[Worker]) -> LoadOptions:
    """Returns the options with aliases such as RPC1 replaced by the devices' own names.

    RPC1 would mean another device once the first worker has gone.
    """
    names = {alias.casefold(): each.name for each in remote_devices(plain) for alias in each.aliases}

    def own_name(name: str) -> str:
        return names.get(name.casefold(), name)

    params = options.params
    params = replace(
        params,
        devices=None if params.devices is None else tuple(map(own_name, params.devices)),
        layers=tuple((own_name(name), count) for name, count in params.layers),
        tensor_overrides=tuple((pattern, own_name(name)) for pattern, name in params.tensor_overrides),
        main_gpu=own_name(params.main_gpu) if isinstance(params.main_gpu, str) else params.main_gpu,
    )
    return replace(options, params=params, memory=tuple((own_name(name), cap) for name, cap in options.memory))


def is_spoilt(params: ModelParams, absent: Collection[str]) -> bool:
    """Returns whether this is a placement by hand that counts on an absent worker."""
    if not (is_by_hand(params) or params.layers):
        return False
    names = list(named_devices(params))
    if params.devices is None and not params.layers:  # llama.cpp then uses every worker
        names += params.rpc
    return any(is_of(name, absent) for name in names)


def without(options: LoadOptions, absent: Collection[str]) -> LoadOptions | None:
    """Returns the options without the absent workers, or None if no device of the user's list is left.

    A placement by hand that counts on one of them is dropped, which leaves the choice to the planner.
    """
    params = options.params
    devices = params.devices
    if devices:
        devices = tuple(name for name in devices if not is_of(name, absent))
        if not devices:
            return None
    if is_spoilt(params, absent):
        params = left_to_planner(params)
    params = replace(params, devices=devices, rpc=tuple(name for name in params.rpc if name not in absent))
    return without_caps(replace(options, params=params), absent)


def left_to_planner(params: ModelParams) -> ModelParams:
    """Returns the params without any placement by hand. The list of devices stays."""
    return replace(params, **{name: getattr(ModelParams(), name) for name in _MANUAL_PLACEMENT_FIELDS})


def without_caps(options: LoadOptions, workers: Collection[str]) -> LoadOptions:
    """Returns the options without the memory caps on these workers' devices."""
    return replace(options, memory=tuple((name, cap) for name, cap in options.memory if not is_of(name, workers)))
