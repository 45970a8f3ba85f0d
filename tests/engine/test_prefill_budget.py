import pytest

from llmrun.engine.prefill_budget import PrefillBudget


@pytest.mark.parametrize(
    ("fixed_s", "token_s", "expected"),
    [(0.02, 0.01, 64), (0.002, 0.001, 256), (0.002, 0.0001, 512), (2, 0.001, 256)],
    ids=["a CPU", "a slow GPU", "a fast GPU", "weights uploaded for each step"],
)
def test_steps_settle_at_a_size_that_stalls_streams_only_briefly(fixed_s, token_s, expected):
    budget = PrefillBudget()
    sizes = []
    for _ in range(10):
        sizes.append(tokens := min(512, budget.tokens))
        budget.observe(tokens, fixed_s + tokens * token_s, was_awaited=True)
    assert sizes[-4:] == [expected] * 4


def test_a_step_that_returned_early_sets_no_budget_but_counts_as_work():
    budget = PrefillBudget()
    budget.observe(512, 0.001, was_awaited=False)
    assert budget.tokens == 32
    budget.observe(512, 10.239, was_awaited=True)
    assert (budget.tokens, budget.prompt_token_s) == (32, pytest.approx(0.01))
