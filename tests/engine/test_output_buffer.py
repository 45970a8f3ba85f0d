import pytest

from llmrun.engine.output_buffer import MAX_DELAY_S, OutputBuffer


@pytest.mark.parametrize(("step_s", "events_per_message"), [(0.0021, 24), (0.02, 3), (0.06, 1)])
def test_quick_steps_share_a_message_and_none_waits_long(step_s, events_per_message):
    now, messages = 0.0, []
    buffer = OutputBuffer(lambda events: messages.append((now, events)), lambda: now)
    for _ in range(72):
        now += step_s
        buffer.add([now])
    assert {len(events) for _, events in messages} == {events_per_message}
    assert all(sent - events[0] <= MAX_DELAY_S for sent, events in messages)
