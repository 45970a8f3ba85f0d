"""Lets a command line with `-ngl 99`, as model cards have it, run on a machine without a GPU."""

import logging
from dataclasses import replace

from llmrun.config.load_options import LoadOptions
from llmrun.planning.device_list import local_devices
from llmrun.types.devices import CPU

_log = logging.getLogger("llmrun")


def without_idle_gpu_layers(options: LoadOptions) -> LoadOptions:
    """Returns the options without `gpu_layers` if no device could take those layers, and warns of that.

    The planner then places the model, on paired workers too. -1 stays, since it has always meant this CPU alone.
    """
    params = options.params
    if not params.gpu_layers or _has_device(options):
        return options
    _log.warning("-ngl %d has no effect, since there is no GPU to use. `llmrun devices` lists them.", params.gpu_layers)
    return options if params.gpu_layers < 0 else replace(options, params=params.with_gpu_layers(None))


def _has_device(options: LoadOptions) -> bool:
    params = options.params
    if params.devices is not None:
        return any(name.upper() != CPU for name in params.devices)
    return bool(params.rpc) or any(device.default for device in local_devices())
