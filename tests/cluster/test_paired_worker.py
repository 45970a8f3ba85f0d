"""Several models share a paired worker's memory cap and its weight cache."""

import logging

import pytest
from benchmarks.machines import machine

import llmrun
from llmrun.cluster.client.probe import probe_paired
from llmrun.cluster.pairing.peers import paired_workers
from llmrun.config.units import MIB
from tests.support.processes import wait_until
from tests.support.replies import GREEDY, assert_same, rescorer

PROMPT = "The three largest cities are"
SETTINGS = {"max_tokens": 12, "ignore_eos": True, **GREEDY}


def reply(model):
    return model.complete(PROMPT, **SETTINGS)


def lendable_bytes():
    return probe_paired(paired_workers().all())[0].paired.lendable_bytes[0]


def test_several_models_share_the_cap_and_a_second_load_sends_almost_nothing(
    model_path, model, tiny_path, own_home, caplog
):
    caplog.set_level(logging.INFO, "llmrun.progress")
    options = {"layers": {"attic": 30}, "context": 256}
    with machine("attic", "--memory", "200M") as attic:
        with llmrun.load(model_path, **options) as first:
            cold_bytes = attic.cable.carried_bytes
            left_bytes = lendable_bytes()
            assert left_bytes == pytest.approx(200 * MIB - first.load().devices[1].used_bytes, abs=2 * MIB)
            with pytest.raises(llmrun.ModelError, match="attic is short by"):
                llmrun.load(model_path, **options)
            with llmrun.load(tiny_path, layers={"attic": 6}, context=256) as second:
                assert len(attic.servers()) == 2 and reply(second).tokens
                wait_until(lambda: f"Holding {first.name} for " in attic.log)
                attic.servers()[1].kill()
                assert reply(second).tokens and reply(first).tokens
                assert (first.status()["recoveries"], second.status()["recoveries"]) == (0, 1)
        wait_until(lambda: lendable_bytes() == 200 * MIB)
        before = attic.cable.carried_bytes
        with llmrun.load(model_path, **options) as again:
            assert attic.cable.carried_bytes - before < 0.05 * cold_bytes and cold_bytes > 100 * MIB
            assert_same(reply(again), reply(model), rescorer(model, PROMPT, **SETTINGS))
    assert "Loading attic: " in caplog.text
