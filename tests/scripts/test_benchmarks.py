import random

from benchmarks import comparison, servers
from benchmarks.client import Lap


def test_laps_alternate_and_ratios_are_paired():
    order, seconds = [], iter([1, 2, 8, 4, 3, 3])

    def runner(name):
        return lambda: order.append(name) or Lap(next(seconds), 0, 0, 0, 0, 10, "")

    race = comparison._alternate("", 3, lambda: (runner("ours"), runner("theirs")))
    assert order == ["ours", "theirs", "theirs", "ours", "ours", "theirs"]
    assert (race.ratios, race.ratio) == ([2, 2, 1], 2)


def test_a_race_runs_against_a_real_server(tiny_path):
    with servers.llmrun(tiny_path, []) as server:
        race = comparison.against(server, server, "long", True, 1, random.Random(0))
        assert server.memory_bytes() > server.process.memory_info().rss
    (first,), (second,) = race.ours, race.theirs
    assert 2000 <= first.prompt_tokens == second.prompt_tokens < 2100
    assert (first.output_tokens, first.cached_tokens, second.cached_tokens) == (32, 0, first.prompt_tokens - 1)
    assert 0 < first.first_token_s < first.seconds
