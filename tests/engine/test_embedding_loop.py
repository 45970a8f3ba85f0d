"""The embedding loop behind the input processor and the controls that it shares with the generating loop."""

from types import SimpleNamespace

import numpy as np
import pytest

from llmrun.engine.controls import Controls
from llmrun.engine.input_processor import InputProcessor
from llmrun.engine.output_buffer import OutputBuffer
from llmrun.engine.pooling.embedding import EmbeddingLoop, PoolingRequest
from llmrun.engine.protocol import Answer, Cancel, Embed, EmptyDeviceCache, Failed, FlushCache, Pause, Resume
from llmrun.types.batch import NO_ROWS, StepOutput
from tests.support.fakes import FakeDeviceCache, FakeRunner, FakeVocabulary

DAMAGED = 99


class FakePooler(FakeRunner):
    """A text's vector is its first token."""

    def submit(self, spans):
        assert self.is_open
        self.steps.append(spans)
        pooled = np.array([[np.nan if span.inputs[0] == DAMAGED else span.inputs[0]] for span in spans], np.float32)
        return SimpleNamespace(borrow=lambda: StepOutput(NO_ROWS, pooled=pooled))


class Engine:
    def __init__(self):
        self.runner = FakePooler(sequences=3, capacity=0, budget=0)
        self.memory = FakeDeviceCache(self.runner)
        self.events = []
        self.loop = EmbeddingLoop(self.runner, self.memory, 3, 10, OutputBuffer(self.events.extend))
        controls = Controls(self.loop, devices=(), free_bytes=len)
        self.send = InputProcessor(self.loop, self.prepare, controls, FakeVocabulary(), self.events.extend).handle

    def prepare(self, id, command):
        return PoolingRequest(id, [list(text) for text in command.texts], command.normalize)

    def embed(self, id, *texts):
        self.send(id, Embed(texts, query=None, truncate=False))

    def run(self):
        """Returns the events since the last call, as a dict that keeps their order."""
        self.loop.take_messages()
        while self.loop.has_work:
            self.loop.step()
        events = dict(self.events)
        assert len(events) == len(self.events)
        self.events.clear()
        return events


@pytest.fixture
def engine():
    return Engine()


def vectors(answer):
    return [np.frombuffer(row, np.float32)[0] for row in answer.value.rows]


def test_texts_share_steps_and_the_request_with_the_fewest_goes_first(engine):
    engine.embed(1, [1] * 4, [2] * 4, [3] * 20, [4], [5], [6], [7])
    engine.embed(-2, [8] * 4)
    events = engine.run()
    assert [[span.inputs[0] for span in step] for step in engine.runner.steps] == [[8, 1], [2], [3], [4, 5, 6], [7]]
    assert [(id, vectors(answer)) for id, answer in events.items()] == [(-2, [8]), (1, [1, 2, 3, 4, 5, 6, 7])]


def test_a_result_that_is_not_finite_fails_only_its_own_request(engine):
    engine.embed(1, [1], [DAMAGED], [2], [3])
    engine.embed(2, [4])
    events = engine.run()
    assert isinstance(events[1], Failed) and vectors(events[2]) == [4]


def test_paused_requests_wait_and_can_be_cancelled(engine):
    engine.send(-1, Pause(retract=True))
    engine.embed(1, [1])
    engine.embed(2, [2])
    engine.send(-2, FlushCache())
    assert engine.run() == {-1: Answer(None), -2: Answer(None)}
    engine.send(1, Cancel())
    engine.send(-3, Resume())
    assert list(engine.run()) == [-3, 2]


def test_while_the_memory_is_gone_requests_fail_and_paused_ones_stay_paused(engine):
    engine.memory.has_room = False
    engine.send(-1, EmptyDeviceCache())
    engine.embed(1, [1])
    assert isinstance(engine.run()[1], Failed)

    engine.send(-2, Pause(retract=False))
    engine.embed(2, [2])
    engine.send(-3, Resume())
    assert {id: type(event) for id, event in engine.run().items()} == {-2: Answer, -3: Failed}
    engine.memory.has_room = True
    engine.send(-4, Resume())
    assert vectors(engine.run()[2]) == [2]
