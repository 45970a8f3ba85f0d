"""Checks how a device's speed is worked out from the times of its steps."""

import math
from dataclasses import asdict, make_dataclass, replace

import pytest

from llmrun import ModelParams
from llmrun.config.context_params import context_params_of
from llmrun.config.load_options import LoadOptions
from llmrun.config.units import GIB, MIB
from llmrun.native.devices import local_devices
from llmrun.native.graph import Work
from llmrun.planning.profile import timing, trials
from llmrun.planning.profile.profile_cache import recall_figures, remember
from llmrun.planning.profile.timing import Figures, speed_from
from llmrun.planning.profile.trials import Trial
from llmrun.planning.search.topology import DEFAULT_SPEED, Link, Speed
from llmrun.types.devices import CPU, find

READ_S = 0.2
TOKEN_S = 0.01


def speed_of(step_s):
    """Returns the speed of a device that takes `step_s(tokens)` for a step of the wide model."""
    trial = Trial(find(CPU, local_devices()), Link(), None, GIB)
    wide = Work(nodes=100, read_bytes=1e8, macs=1e8)
    thin = Figures(Work(nodes=100, attention_macs=1), 0, 0)
    return speed_from(trial, Figures(wide, step_s(1), step_s(64), 20, step_s(20)), thin, thin)


def test_a_device_that_reads_and_then_computes_shares_no_time():
    speed = speed_of(lambda tokens: READ_S + (tokens - 1) * TOKEN_S)
    assert (speed.per_mac * 1e8, speed.shared_read_time) == pytest.approx((TOKEN_S, 0))


def test_a_device_that_computes_while_it_reads_gets_its_true_cost_of_arithmetic():
    speed = speed_of(lambda tokens: max(READ_S, tokens * TOKEN_S))
    assert (speed.per_mac * 1e8, speed.shared_read_time) == pytest.approx((TOKEN_S, 1 - TOKEN_S / READ_S))


@pytest.mark.parametrize("piece_s", [0, 10])
def test_a_mistimed_piece_gives_a_share_within_its_bounds(piece_s):
    speed = speed_of(lambda tokens: piece_s if tokens == 20 else READ_S + (tokens - 1) * TOKEN_S)
    assert 0 <= speed.shared_read_time <= 1 and speed.per_mac > 0


def test_a_speed_that_was_stored_without_the_share_still_opens(own_home):
    figures = asdict(DEFAULT_SPEED)
    del figures["shared_read_time"]
    remember({"device": "old"}, make_dataclass("Earlier", figures)(**figures))
    assert recall_figures({"device": "old"}, Speed) == DEFAULT_SPEED


@pytest.mark.parametrize(("limit_s", "is_large", "tokens"), [(0, False, 64), (math.inf, True, 512)])
def test_only_a_slow_gpu_is_timed_at_a_cpus_sizes(monkeypatch, tmp_path, limit_s, is_large, tokens):
    monkeypatch.setattr(timing, "_SLOW_GPU_STEP_S", limit_s)
    monkeypatch.setattr(trials, "_CPU_ROOM_BYTES", 16 * MIB)
    gpu = replace(find(CPU, local_devices()), kind="gpu")
    benchmark = trials.Benchmark(context_params_of(LoadOptions(ModelParams()), 256), weight_type=8, width=512)
    trial = timing._shrunk_if_slow(trials.trial_for(gpu, Link(), benchmark, 24 * GIB), tmp_path / "probe.gguf")
    assert (trial.is_large, trial.prefill_tokens) == (is_large, tokens)
