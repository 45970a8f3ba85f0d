"""Compares a plan with the load that followed it."""

import pytest

from llmrun.config.units import MIB

KINDS = ("weights_bytes", "kv_bytes", "compute_bytes")


def used(device):
    return sum(device[kind] for kind in KINDS)


def assert_as_planned(plan, model):
    planned, real = plan.to_dict(), model.status()["plan"]
    assert real["context"] == plan.context
    for expected, device in zip(planned["devices"], real["devices"], strict=True):
        assert [device[key] for key in ("name", "blocks", "output")] == [
            expected[key] for key in ("name", "blocks", "output")
        ]
        for kind in KINDS:  # llama.cpp's log, the source of the real figures, rounds each buffer to 0.01 MiB
            assert device[kind] == pytest.approx(expected[kind], rel=0.03, abs=0.02 * MIB), (device["name"], kind)
        assert used(device) <= device["budget_bytes"]
