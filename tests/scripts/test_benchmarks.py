import json
import random
import socket
import subprocess
import sys
from dataclasses import asdict, replace

import gguf
import pytest
from benchmarks import __main__ as bench
from benchmarks import baseline, comparison, pipeline, scaling, servers
from benchmarks.client import Lap
from benchmarks.contests import OURS
from benchmarks.emulated_link import Cable, relay
from benchmarks.machines import home_at, machine
from benchmarks.pacing import LIKE_A_GPU, Pace, environment
from benchmarks.pipeline_rows import ROWS
from benchmarks.workers import NEAR

import llmrun
from llmrun.store.library import Library

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="pacing needs Linux")

ONE_STEP = """
import json, sys, time
from llama_cpp import Llama
model = Llama(sys.argv[1], n_ctx=64, n_threads=1, logits_all=True, verbose=False)
started = time.monotonic()
model.eval([1])
print(json.dumps({"seconds": time.monotonic() - started, "logits": model.scores[0].tolist()}))
"""


def test_laps_alternate_and_ratios_are_paired():
    order = []
    seconds = iter([1, 2, 8, 4, 3, 3])

    def run(side):
        order.append(side)
        return Lap(
            next(seconds), first_token_s=0, per_token_s=0, prompt_tokens=0, cached_tokens=0, output_tokens=10, text=""
        )

    result = comparison._alternate("", 3, lambda: (lambda: run("ours"), lambda: run("theirs")))
    assert order == ["ours", "theirs", "theirs", "ours", "ours", "theirs"]
    assert result.ratios == [2, 2, 1]
    assert result.ratio == 2


def test_a_comparison_runs_against_a_real_server(tiny_path):
    with servers.llmrun(tiny_path, []) as server:
        result = comparison.compare(server, server, "long", laps=1, rng=random.Random(0), penalties=True)
        assert server.memory_bytes() > server.process.memory_info().rss
    (first,) = result.ours
    (second,) = result.theirs
    assert 2000 <= first.prompt_tokens == second.prompt_tokens < 2100
    assert first.output_tokens == 32
    assert first.cached_tokens == 0
    assert second.cached_tokens == first.prompt_tokens - 1
    assert 0 < first.first_token_s < first.seconds


@linux_only
def test_a_paced_process_gives_the_same_logits_and_is_no_faster_than_its_pace(tiny_path):
    step_s = 0.5
    blocks = [each for each in gguf.GGUFReader(tiny_path).tensors if each.name.startswith("blk.")]
    weights_bytes = sum(int(each.n_bytes) for each in blocks if len(each.shape) > 1)

    def step(pace):
        command = [sys.executable, "-c", ONE_STEP, tiny_path]
        return json.loads(subprocess.check_output(command, env=environment(pace)))

    real = step(None)
    paced = step(Pace("slow", weights_bytes / step_s / 1e6, gigaflops=1000))
    assert paced["logits"] == real["logits"]
    assert paced["seconds"] >= step_s


@linux_only
def test_the_pace_reaches_a_workers_rpc_server():
    with machine(None, pace=LIKE_A_GPU) as worker:
        (server,) = worker.servers()
        assert any("pacing-" in each.path for each in server.memory_maps())


def test_a_cable_counts_what_clients_send_apart_from_the_answers():
    cable = Cable()
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        relay(listener.getsockname()[1], NEAR, cable) as port,
        socket.create_connection(("127.0.0.1", port)) as client,
        listener.accept()[0] as server,
    ):
        client.sendall(b"ask")
        assert server.recv(3, socket.MSG_WAITALL) == b"ask"
        server.sendall(b"answer")
        assert client.recv(6, socket.MSG_WAITALL) == b"answer"
    assert (cable.sent_bytes, cable.carried_bytes) == (3, 9)


def test_a_machine_lists_its_stored_model(tiny_path):
    with machine("a", paired=False, stored_model=tiny_path) as worker, home_at(worker.home):
        (listed,) = (each for each in Library().on_disk() if each.path.is_relative_to(worker.home))
        assert listed.path.read_bytes() == tiny_path.read_bytes()


def test_an_unknown_baseline_is_refused():
    with pytest.raises(llmrun.Error, match="can't export the baseline no-such"), baseline.exported("no-such"):
        pass


def stored_row(row):
    """Returns a result in which llmrun reads four times as fast as llama-server, and is twice as fast in all."""
    ours = Lap(5, first_token_s=1, per_token_s=0.1, prompt_tokens=100, cached_tokens=0, output_tokens=40, text="")
    theirs = replace(ours, seconds=10, first_token_s=4, per_token_s=0.15)
    plan = {
        "devices": [{"name": "a", "blocks": 3, "output": True}],
        "draft_device": None,
        "ubatch_size": 64,
        "predicted": {"decode_tokens_per_s": 11, "prefill_tokens_per_s": 90},
    }
    return {
        **{key: getattr(row, key) for key in ("title", "model", "cluster", "hand_tuned_flags", "hand_tuned_split")},
        "plan": plan,
        "laps": {OURS: [asdict(ours)], pipeline.HAND_TUNED: [asdict(theirs)]},
        "lone_laps": [asdict(ours)],
    }


@pytest.mark.parametrize(("name", "ratios"), [("prompt", ["4.00"]), ("edit", ["2.00", "1.50"])])
def test_a_row_reports_its_own_measures_and_says_what_is_emulated(name, ratios):
    lines = list(pipeline.describe(ROWS[name], stored_row(ROWS[name])))
    assert "(emulated: " in lines[0]
    assert any("decoding 1.10" in line and "prefill 0.90" in line for line in lines)
    assert [line.split("|")[-2].split()[0] for line in lines if f"| {pipeline.HAND_TUNED} |" in line] == ratios


def test_scaling_reuses_the_pipelines_rows_and_is_redrawn_from_stored_laps(tmp_path, monkeypatch):
    measured = []

    def run(*flags):
        monkeypatch.setattr(sys, "argv", ["bench", "--workload", "scaling", *map(str, flags)])
        bench.main()

    monkeypatch.setattr(bench, "ensure_reference", lambda: tmp_path)
    monkeypatch.setattr(bench, "local_devices", list)
    monkeypatch.setattr(pipeline, "measure_row", lambda row, *_: measured.append(row) or stored_row(row))
    run("--workload", "pipeline", "--json", tmp_path / "laps.json")
    run("--stored", tmp_path / "laps.json", "--plot", tmp_path / "plot.svg")
    assert len(measured) == len(ROWS) + len(scaling.POINTS) - 2
    drawn = (tmp_path / "plot.svg").read_text(encoding="utf-8")
    assert "Real: " in drawn
    assert "Emulated" in drawn


@pytest.mark.parametrize(
    "flags",
    [
        "--row prompt",
        "--workload chat --baseline HEAD",
        "--workload pipeline --workload chat",
        "--workload pipeline --flags=-v",
        "--workload pipeline --plot plot.svg",
        "--workload scaling --row users --plot plot.svg",
    ],
)
def test_flags_that_do_not_go_together_are_refused(flags, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["bench", *flags.split()])
    with pytest.raises(SystemExit, match="2"):
        bench._parse_arguments()
