"""Makes plans repeatable, and compares a plan with the load that followed it."""

import pytest

from llmrun.config.context_params import context_params_of
from llmrun.config.load_options import load_options
from llmrun.config.units import GIB, MIB
from llmrun.native.devices import all_devices
from llmrun.planning.profile.profile_cache import remember
from llmrun.planning.profile.profiler import speed_key
from llmrun.planning.profile.sizing import survey
from llmrun.planning.profile.trials import benchmark_of
from llmrun.planning.search.topology import Speed
from llmrun.rpc.probe import probe
from llmrun.store.gguf_header import read_header

KINDS = ("weights_bytes", "kv_bytes", "compute_bytes")
ONE_CORE = Speed(
    per_node=1e-6,
    per_byte=1e-10,
    per_mac=4e-11,
    per_attention_mac=2e-10,
    per_kv_byte=0,
    per_prompt_attention_mac=1e-10,
)


def cache_speeds(path, **options):
    """Stores one fixed speed for every device of these load options, so that planning this model times none of them."""
    checked = load_options(None, options)
    devices = all_devices(probe(checked.params.rpc))
    benchmark = benchmark_of(survey(read_header(path), checked, devices), context_params_of(checked, context=1))
    for device in devices:
        remember(speed_key(device, benchmark), ONE_CORE, room_bytes=2 * GIB)


def used(device):
    """Returns the bytes that a device of a plan's JSON holds."""
    return sum(device[kind] for kind in KINDS)


def assert_as_planned(plan, model):
    """Checks that the loaded model has the plan's context, blocks and sizes, and keeps to its budgets."""
    real = model.status()["plan"]
    assert real["context"] == plan.context
    assert (real["parallel"], real["spare_sequences"]) == (plan.parallel, plan.spare_sequences)
    for expected, device in zip(plan.to_dict()["devices"], real["devices"], strict=True):
        for key in ("name", "blocks", "output"):
            assert device[key] == expected[key]
        for kind in KINDS:  # llama.cpp's log, the source of the real figures, rounds each buffer to 0.01 MiB
            assert device[kind] == pytest.approx(expected[kind], rel=0.03, abs=0.02 * MIB), (device["name"], kind)
        assert used(device) <= device["budget_bytes"]
