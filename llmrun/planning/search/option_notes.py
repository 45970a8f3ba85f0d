"""Checks the MoE cache against the devices, and tells what the options come to on a model."""

from collections.abc import Sequence

from llmrun.config.architectures import SPARSE_ONLY_ALONE
from llmrun.config.load_options import LoadOptions
from llmrun.config.model_settings import ModelHeader, settings_of
from llmrun.config.rope import notes_on_rope
from llmrun.config.units import size
from llmrun.errors import ArgumentError
from llmrun.types.devices import Device
from llmrun.types.plans import DevicePlan


def check_moe_cache_has_a_device(options: LoadOptions, offered: Sequence[Device]) -> None:
    """Raises ArgumentError for an MoE cache with only the CPU to run on. `offered` has the other devices."""
    if options.moe_cache_mib and (not offered or options.params.gpu_layers == 0):
        raise ArgumentError(
            "The MoE cache needs a GPU with layers, and this model runs on the CPU alone. "
            "Leave out moe_cache_mib (--moe-cache-mib). `llmrun devices` lists the GPUs."
        )


def notes_on_options(options: LoadOptions, header: ModelHeader, devices: Sequence[DevicePlan]) -> list[str]:
    """Returns the notes for a plan that puts the model on these devices."""
    notes = notes_on_rope(options, settings_of(options, header))
    caches = [f"{size(each.moe_cache_bytes)} of {each.name}" for each in devices if each.moe_cache_bytes]
    if caches:
        notes.append(f"The MoE cache takes {' and '.join(caches)}, counted as compute. No speed here allows for it.")
    elif options.moe_cache_mib:
        notes.append("There is no MoE cache: no block on a GPU has its experts in RAM in a form that a GPU can read.")
    is_dense = options.parallel != 1 or options.flash_attention == "off"
    if is_dense and header.metadata.get("general.architecture") in SPARSE_ONLY_ALONE:
        notes.append(
            "llama.cpp gives this model dense attention, which may make its replies worse. "
            "-np 1 with flash attention gives it the sparse attention that it was trained with."
        )
    return notes
