"""The relay lets real llama.cpp have several steps in flight over real workers, and no ticket reaches a result."""

import contextlib
import queue
import signal
import threading

import numpy as np
import pytest
from benchmarks.machines import machine

from llmrun import ModelParams
from llmrun.cluster.client.probe import probe_paired
from llmrun.cluster.client.sessions import new_session
from llmrun.cluster.pairing.peers import paired_workers
from llmrun.cluster.relay.relay import Relay
from llmrun.config.context_params import ContextParams
from llmrun.errors import StrayTicketError
from llmrun.native.context import Context
from llmrun.native.devices import all_devices
from llmrun.native.model import NativeModel
from llmrun.native.pipelined_context import PipelinedContext
from llmrun.rpc.probe import probe
from llmrun.types.batch import Span
from llmrun.types.layout import Layout, resolve
from tests.support import tiny

pytestmark = pytest.mark.slow

PARAMS = ContextParams(256, 4, 4, 32, 64, 16, 1, "off", "f32", "f32")
PIECES = [[Span(0, 0, list(b"Hello, w"), 0)], [Span(0, 8, list(b"orld, ho"), 0)]]
# Recurrent models compute the spans of one length together, and so return these rows in another order.
WITH_OUTPUTS = [[Span(0, 16, list(b"w are"), 3), Span(1, 0, [7], 1), Span(2, 0, [8, 9], 2)], [Span(1, 1, [9], 1)]]


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """A plain and a paired worker behind a relay, with the plain one's machine."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LLMRUN_HOME", str(tmp_path_factory.mktemp("home")))
        with machine(None) as plain, machine("attic"):
            failures = queue.SimpleQueue()
            workers = [*probe([plain.name]), *probe_paired(paired_workers().all())]
            relay = Relay(workers, new_session("a test", patience=100), failures.put)
            yield relay, plain
            assert failures.empty()


@contextlib.contextmanager
def split_context(relay, path, output="attic", **params):
    plain, attic = (worker.name for worker in relay.workers)
    params = ModelParams(**({"layers": {plain: 3, attic: 3}} | params))
    layout = resolve(params, all_devices(relay.workers), output, tied=False)
    with (
        contextlib.closing(NativeModel(path, params, layout)) as model,
        contextlib.closing(PipelinedContext(model, PARAMS, relay)) as context,
    ):
        context.decode([Span(0, 0, [0], 1)])  # as an engine does, which shows the relay what passes between workers
        context.clear()
        yield context


def local_logits(path, steps):
    with (
        contextlib.closing(NativeModel(path, ModelParams(), Layout((), (), 0, ()))) as model,
        contextlib.closing(Context(model, PARAMS)) as context,
    ):
        return [context.decode(step).logits for step in steps]


@contextlib.contextmanager
def frozen(worker):
    """Thaws the worker after a minute at the latest, so that a step that waits for it fails the test."""
    thaw = threading.Timer(60, worker.send, [signal.SIGCONT])
    worker.send(signal.SIGSTOP)
    thaw.start()
    try:
        yield
        assert thaw.is_alive(), "a step waited for the worker"
    finally:
        thaw.cancel()
        worker.send(signal.SIGCONT)


def assert_equal(handles, expected):
    for handle, logits in zip(handles, expected, strict=True):
        np.testing.assert_allclose(handle.result().logits, logits, atol=2e-3)


@pytest.mark.parametrize("kind", tiny.KINDS)
def test_steps_are_submitted_while_the_first_worker_stands_still(cluster, tmp_path, kind):
    relay, plain = cluster
    path = tiny.write(kind, tmp_path / "model.gguf")
    steps = PIECES + WITH_OUTPUTS
    with split_context(relay, path) as context:
        for step in steps:  # a new shape may need a larger buffer, for which llama.cpp must wait
            context.decode(step)
        context.clear()
        ended = threading.Event()
        with frozen(plain):
            handles = [context.submit(step) for step in steps]
            handles[-1].when_ready(ended.set)
            assert not (any(handle.is_ready for handle in handles) or ended.is_set())
        assert ended.wait(60)
        assert_equal(handles, local_logits(path, steps))


def test_a_step_whose_last_ubatch_has_no_output_is_not_over_with_its_logits(cluster, tiny_path):
    relay, _ = cluster
    step = [Span(1, 0, [7], 1), Span(0, 0, list(range(40)), 0)]
    with split_context(relay, tiny_path) as context:
        handle = context.submit(step)
        assert_equal([handle], local_logits(tiny_path, [step]))
        assert sum(each.answer.work.graphs for each in handle._awaited) == 2 * 3  # for each worker and ubatch


def test_a_worker_with_only_the_output_layer_survives_new_buffers(cluster, tiny_path):
    relay, _ = cluster
    with split_context(relay, tiny_path, layers={relay.workers[0].name: 6}) as context:
        context.close()
        context.open()
        handles = [context.submit(step) for step in PIECES + WITH_OUTPUTS]
        assert_equal(handles, local_logits(tiny_path, PIECES + WITH_OUTPUTS))


def test_a_restored_state_is_not_taken_for_a_steps_inputs(cluster, tiny_path):
    with split_context(cluster[0], tiny_path) as context:
        context.decode(PIECES[0])
        state = context.save(0, 8, partial=False)
        works = []
        for is_restored in (False, True):
            assert context.load(0, state) if is_restored else context.rewind(0, 8)
            works.append(
                next(each.answer.work for each in context.submit(PIECES[1])._awaited if each.answer.work.graphs)
            )
            context.clear()
        assert works[0].input_bytes == works[1].input_bytes > 0 and works[1].fresh_bytes > 0


def test_with_the_output_layer_here_only_pieces_of_a_prompt_run_ahead(cluster, tiny_path):
    relay, plain = cluster
    with split_context(relay, tiny_path, output="CPU") as context:
        context.decode(PIECES[0])
        context.clear()
        with frozen(plain):
            handles = [context.submit(step) for step in PIECES]
        handles += [context.submit(step) for step in WITH_OUTPUTS]
        assert handles[-1].is_ready and handles[-1].result().timing.stages == 1
        assert_equal(handles, local_logits(tiny_path, PIECES + WITH_OUTPUTS))


@pytest.mark.parametrize("pattern", [r"blk\.3\.attn_norm", r"blk\.3\.attn_v", r"blk\.[14]\.ffn_(up|down)"])
def test_a_tensor_that_this_machine_computes_on_is_waited_for(cluster, tiny_path, pattern):
    """With the first pattern, one tensor goes both to this machine and to the second worker."""
    with split_context(cluster[0], tiny_path, tensor_overrides={pattern: "CPU"}) as context:
        handles = [context.submit(step) for step in PIECES + WITH_OUTPUTS]
        assert_equal(handles, local_logits(tiny_path, PIECES + WITH_OUTPUTS))


def test_a_ticket_that_stays_on_this_machine_gives_no_output(cluster, tiny_path, monkeypatch):
    relay, _ = cluster
    with split_context(relay, tiny_path, output="CPU") as context:
        monkeypatch.setattr(relay._tickets, "rows_to_issue", lambda *_: 1)
        with pytest.raises(StrayTicketError, match="stayed on this machine"):
            context.submit([Span(0, 0, [1, 2], 1)])


def test_a_state_that_is_saved_behind_steps_in_flight_is_real(cluster, tiny_path):
    with split_context(cluster[0], tiny_path) as context:
        for step in PIECES:
            context.submit(step)
        state = context.save(0, 16, partial=False)
        context.clear()
        assert context.load(0, state)
        assert_equal([context.submit(WITH_OUTPUTS[0])], local_logits(tiny_path, PIECES + WITH_OUTPUTS)[2:3])


def test_a_paired_worker_sends_the_top_logits_and_keeps_the_rows(cluster, model_path):
    relay, _ = cluster
    steps = [[Span(0, start, [100 + start, 200], 2)] for start in (0, 2, 4)]
    with split_context(relay, model_path, layers={"CPU": 28, "attic": 2}) as context:
        whole = [context.decode(step).logits for step in steps]
        context.clear()
        handles = [context.submit([span._replace(top_logits_suffice=True) for span in step]) for step in steps]
        for handle, expected in zip(handles, whole, strict=True):
            output = handle.result()
            for row, cut, whole_row in zip(output.logits, output.cuts, expected, strict=True):
                sent = np.isfinite(row)
                assert sent.sum() == 256 and (row[sent] == whole_row[sent]).all()
                assert whole_row[~sent].max() <= cut.floor == row[sent].min()
                assert (cut.whole_row() == whole_row).all()
