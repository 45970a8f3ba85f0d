"""A worker's owner sees what it holds, and pauses or limits it."""

import json
import re

import pytest
from benchmarks.machines import home_at, machine

import llmrun
from llmrun.cluster.client import connect
from llmrun.cluster.pairing.identity import identity_in
from llmrun.cluster.pairing.peers import client_folder, machine_name, paired_workers
from llmrun.cluster.wire import messages
from llmrun.cluster.worker import control
from llmrun.cluster.worker.state import WorkerState
from llmrun.config.units import long_duration, parse_duration
from llmrun.runtime import holders
from llmrun.runtime.lifecycle import rebalance
from tests.support.processes import run_cli, wait_until

SETTINGS = {"max_tokens": 300, "ignore_eos": True, "logit_bias": {97: 100}}


@pytest.fixture(scope="module")
def workers(home, tmp_path_factory):
    """One paired worker, in a home of this module's."""
    with home_at(tmp_path_factory.mktemp("client")), machine("attic", "--memory", "64M") as attic:
        yield attic


def as_owner(attic, *arguments):
    return run_cli(*arguments, env={"LLMRUN_HOME": str(attic.home)})


def ask(attic, op, **arguments):
    with home_at(attic.home):
        state = WorkerState("attic")
    return control.ask(state, op, **arguments)


def blocks_on_attic(model):
    status = model.status()
    devices = status["plan"]["devices"] if status["state"] == "ready" else None
    return devices and sum(each["blocks"] for each in devices if each["name"] == "attic")


def test_a_pause_and_a_limit_hand_over_and_the_model_moves_back(workers, tiny_path, monkeypatch, caplog):
    attic = workers
    for name in ("PROBE_S", "IDLE_S", "STEADY_S", "_PRESENT_PROBE_S"):
        monkeypatch.setattr(rebalance, name, 0.2)
    with llmrun.load(tiny_path, layers={"CPU": 2, "attic": 4}, context=512, threads=1) as model:
        (status,) = json.loads(as_owner(attic, "status", "--json").stdout)["workers"]
        (held,) = status["holdings"]
        assert (status["state"], held["client"], held["model"]) == ("lending", machine_name(), "tiny")
        assert held["held_bytes"]["CPU"] > 0

        stream = model.stream_completion("a", **SETTINGS)
        next(stream)
        model.pause()
        wait_until(lambda: model.status()["workers"][0]["busy_s"] > 0)
        said = as_owner(attic, "worker", "pause", "--for", "1h").stderr
        assert said == "The worker attic is paused for another 1 h, and holds nothing.\n" and not attic.servers()
        model.resume()
        assert stream.reply().text == "a" * 300 and blocks_on_attic(model) == 0
        assert "Worker attic hands its part back: it is paused by its owner, for another 1 h." in caplog.text
        assert model.status()["workers"][0]["paused"] and "was lost" not in caplog.text

        assert "lends up to 64 MiB of CPU" in as_owner(attic, "worker", "resume").stderr
        wait_until(lambda: blocks_on_attic(model) == 4)
        assert model._supervisor.registry.losses("attic") == 0

        assert ask(attic, "limit", limit_bytes=32 * 2**20)["holdings"]
        assert as_owner(attic, "worker", "limit", "0").stderr.endswith("holds nothing.\n")
        wait_until(lambda: "its owner has limited it to 0.0 MiB" in caplog.text)
        assert model.complete("a", **SETTINGS).text == "a" * 300 and blocks_on_attic(model) == 0
        ask(attic, "limit", limit_bytes=None)
        wait_until(lambda: blocks_on_attic(model) == 4)

        assert re.fullmatch(r"Freed 0\.\d+ MiB of weights.\n", as_owner(attic, "clean", "weights").stderr)
        assert not list((attic.home / "cache/weights").rglob("*/*/*")) and model.complete("a", max_tokens=1).tokens


def test_a_plan_counts_the_running_models_memory_as_its_own(workers, tiny_path, monkeypatch):
    ask(workers, "limit", limit_bytes=None)
    options = {"layers": {"attic": 6}, "context": 4096, "threads": 1}
    with llmrun.load(tiny_path, **options) as model:
        held_bytes = ask(workers, "status")["holdings"][0]["held_bytes"]["CPU"]
        ask(workers, "limit", limit_bytes=held_bytes * 3 // 2)
        with pytest.raises(llmrun.ModelError, match=f"{machine_name()} holds .* of the worker attic"):
            llmrun.plan(tiny_path, **options)
        running = holders.Holding.of_statuses("The server", [model.status()])
        monkeypatch.setattr("llmrun.runtime.plan.holdings_of_servers", lambda: running)
        plan = llmrun.plan(tiny_path, **options)
        assert plan.devices[-1].blocks == 6 and "This plan counts that as free" in plan.notes[0]


def test_a_pause_ends_by_itself_and_only_the_owner_can_ask_for_one(workers):
    ended = workers.log.count("The pause is over.")
    assert ask(workers, "pause", seconds=1)["state"] == "paused"
    wait_until(lambda: ask(workers, "status")["state"] == "lending" and workers.log.count("The pause is over.") > ended)
    (peer,) = paired_workers().all()
    with connect.connect(peer.endpoints[0], peer.fingerprint, identity_in(client_folder()).as_client(), 20) as client:
        messages.receive(client)
        messages.send(client, op="pause")
        with pytest.raises(llmrun.WorkerError, match="no such request"):
            messages.receive(client)
    result = run_cli("worker", "pause")
    assert result.returncode == 1 and "as the same user" in result.stderr
    assert ask(workers, "status")["state"] == "lending"


@pytest.mark.parametrize(
    ("text", "shown"),
    [("45s", "45 s"), ("90 min", "1 h 30 min"), ("1.5H", "1 h 30 min"), ("1h5m", "1 h 5 min"), ("2d", "48 h")],
)
def test_times(text, shown):
    assert long_duration(parse_duration("--for", text)) == shown


@pytest.mark.parametrize("text", ["", "1", "0m", "-1h", "1ms", "soon"])
def test_a_time_needs_its_unit(text):
    with pytest.raises(llmrun.ArgumentError, match="such as 30m"):
        parse_duration("--for", text)
