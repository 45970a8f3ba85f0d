import random

from benchmarks import comparison, servers
from benchmarks.client import Lap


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
