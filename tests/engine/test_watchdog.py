import itertools
import subprocess
import sys

import pytest

from llmrun.engine.step_deadline import StepDeadline
from llmrun.engine.watchdog import Activity, watch
from llmrun.types.batch import Span


def span(tokens, start=0, outputs=1):
    return Span(sequence=0, start=start, inputs=[1] * tokens, outputs=outputs)


def stepping(step, seen_s=0.1):
    step_deadline = StepDeadline()
    step_deadline.observe([span(1)], seen_s)
    step_deadline.begin_step([step])
    return step_deadline


def waited_s(step_deadline, activity=lambda _: Activity(0, 0, 0)):
    """Until the watchdog gives up, or ten hours."""
    ticks = itertools.count()
    slept = [0]

    def sleep(seconds):
        slept[0] += seconds
        if slept[0] >= 36000:
            raise TimeoutError

    try:
        watch(step_deadline, 1, lambda: activity(next(ticks)), sleep)
    except TimeoutError:
        return None
    return slept[0]


def test_a_stalled_token_is_noticed_soon_and_a_long_prefill_gets_its_time():
    assert 8 < waited_s(stepping(span(1))) < 10
    assert waited_s(stepping(span(512))) > 512 * 0.1
    assert waited_s(stepping(span(1, start=30000))) > 0.1 * 30000 / 512


def test_a_step_waits_for_those_that_the_workers_have_not_finished():
    step_deadline = stepping(span(512, outputs=0))
    step_deadline.end_step(0.001)
    step_deadline.begin_step([span(1, start=512)])
    assert waited_s(step_deadline) > 512 * 0.1


@pytest.mark.parametrize(
    "activity", [lambda n: Activity(n, 0, 0), lambda n: Activity(0, n, 0), lambda n: Activity(0, 0, n)]
)
def test_computing_reading_or_sending_is_never_a_stall(activity):
    assert waited_s(stepping(span(1)), activity) is None


def test_work_beside_the_decode_thread_is_no_sign_of_life():
    script = """
import threading, time
from llmrun.engine.watchdog import read_activity
def spin():
    while True: pass
threading.Thread(target=spin, daemon=True).start()
before = read_activity().cpu_s
time.sleep(1)
print(read_activity().cpu_s - before)
"""
    assert float(subprocess.check_output([sys.executable, "-c", script])) < 0.1


def test_an_idle_engine_waits_for_ever_unless_a_connection_has_closed():
    assert waited_s(StepDeadline()) is None
    assert waited_s(StepDeadline(), lambda _: Activity(0, 0, 0, True)) < 2
