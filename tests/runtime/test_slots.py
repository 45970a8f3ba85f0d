"""Checks that the planner's choice of slots reaches the engine, and what later loads and other commands make of it."""

from dataclasses import replace

import pytest

import llmrun
from llmrun.cluster.client.registry import Availability
from llmrun.config.load_options import load_options
from llmrun.config.sequences import ONE_SEQUENCE, Sequences
from llmrun.config.units import MIB
from llmrun.planning.job import PlanJob
from llmrun.planning.search.eviction import Resident
from llmrun.runtime import planner_client
from llmrun.runtime.loading.load_planner import after_load
from llmrun.runtime.model_spec import LoadHistory
from llmrun.runtime.planner_client import Neighbours
from llmrun.types.plans import Plan, Recipe
from tests.support import tiny

OPTIONS = load_options(None, {})


@pytest.mark.slow
def test_a_model_keeps_its_slots_when_more_memory_comes_free(tmp_path, monkeypatch):
    # Each sequence takes 5 MiB of the window's pool.
    path = tiny.write("sliding", tmp_path / "m.gguf", metadata={"gemma3.attention.sliding_window": 4096})
    run = planner_client.run
    caps = {"CPU": 33 * MIB}
    monkeypatch.setattr(planner_client, "run", lambda job: run(replace(job, learned=caps)))
    with llmrun.load(path, devices=[], ubatch_size=64) as model:
        first = model.status()["plan"]
        assert (first["context"], first["parallel"], first["spare_sequences"]) == (32768, 3, 0)
        caps.clear()
        model.unload()
        assert model.load().parallel == 3
        model.reload()
        assert model.status()["plan"]["devices"][0]["kv_bytes"] == first["devices"][0]["kv_bytes"]
        assert model.info().parallel == 3


def test_slots_that_were_chosen_while_a_worker_was_away_are_not_kept():
    def plan_with(sequences):
        return Plan(4096, (), (), None, 512, _recipe=Recipe(OPTIONS, sequences=sequences))

    away = Availability(None, absent={"attic": llmrun.WorkerError()})
    history = after_load(LoadHistory(), plan_with(ONE_SEQUENCE), away)
    history = after_load(history, plan_with(Sequences(4, 5)), Availability(None))
    history = after_load(history, plan_with(ONE_SEQUENCE), away)
    assert history.sequences == (4, 5)


def test_a_pool_unloads_no_model_for_anothers_sequences():
    other = Resident({"CPU": MIB}, {"CPU": MIB}, workers=(), is_busy=False, last_used=0)
    job = PlanJob(None, OPTIONS, (), None)
    assert Neighbours(leaving=[other]).counted_in(job, {}).sequences == ONE_SEQUENCE
    assert Neighbours(staying=[other]).counted_in(job, {}).sequences is None
