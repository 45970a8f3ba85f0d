"""Checks that the chosen context goes by memory, and that no timing moves it."""

from dataclasses import replace

import pytest

from llmrun.config.units import GIB
from llmrun.planning.search import choice
from llmrun.planning.search.checked_choice import choose_checked
from llmrun.planning.search.placement import PlacementConstraints
from llmrun.planning.search.placement_cost import Costs
from llmrun.planning.search.topology import Cluster
from llmrun.types.plans import DevicePlan
from tests.support.described import ATTIC, DEN, ETHERNET, LAPTOP, home, mistimed, node, sizes_of

HOST = node("CPU", "desktop CPU")


def cpu_worker(name, gibibytes):
    return node(name, "desktop CPU", ETHERNET, gibibytes)


CLUSTERS = {
    "a GPU that spills to the CPU": home(),
    "GPUs on several machines": home(ATTIC, DEN, LAPTOP),
    "a small and a large worker": Cluster(HOST, (cpu_worker("a", 8), cpu_worker("b", 40)), host_takes_blocks=False),
    "CPUs that are all needed": Cluster(node("CPU", "desktop CPU", gibibytes=16), (cpu_worker("a", 28),)),
    "too little for a useful context": Cluster(HOST, (cpu_worker("a", 37.2),), host_takes_blocks=False),
}


def context_on(cluster):
    return choice.choose(sizes_of("70B"), cluster, PlacementConstraints()).setup.context


def dry_load_with_error(sizes, cluster):
    """Returns a dry load that finds 3% more than the cost model estimates."""

    def dry_load(placement):
        costs = Costs(sizes, cluster, placement.setup)
        return [
            DevicePlan(each.node.name, 0, False, 1.03 * costs.bytes_on(*each), 0, 0, each.node.limit_bytes)
            for each in costs.holdings(placement)
        ]

    return dry_load


@pytest.mark.parametrize("name", CLUSTERS)
@pytest.mark.slow
def test_noise_in_the_timings_never_moves_the_context(name):
    cluster = CLUSTERS[name]
    assert {context_on(mistimed(cluster, seed)) for seed in range(8)} == {context_on(cluster)}


@pytest.mark.slow
def test_noise_moves_the_blocks_but_not_the_context_where_dry_loads_correct_the_estimates():
    sizes = sizes_of("70B")
    cluster = home(ATTIC, DEN)
    dry_load = dry_load_with_error(sizes, cluster)

    def placement_with(seed):
        checked = choose_checked(sizes, cluster, PlacementConstraints(), dry_load, lambda each: mistimed(each, seed))
        assert any(each.extra_bytes for each in checked.cluster.nodes)
        assert all(each.used_bytes <= each.budget_bytes for each in dry_load(checked.placement))
        return checked.placement

    placements = [placement_with(seed) for seed in range(6)]
    assert len({each.stages for each in placements}) > 1
    assert len({each.setup.context for each in placements}) == 1


def test_a_model_that_does_not_fit_is_refused_without_timing():
    sizes = sizes_of("70B")
    cluster = Cluster(HOST, (DEN,), host_takes_blocks=False)
    timed = []
    checked = choose_checked(sizes, cluster, PlacementConstraints(), dry_load_with_error(sizes, cluster), timed.append)
    assert checked.placement is None and not timed


def test_a_longer_context_never_brings_in_another_worker():
    enough = replace(ATTIC, room_bytes=39 * GIB)
    assert context_on(Cluster(HOST, (enough, DEN))) == context_on(Cluster(HOST, (enough,))) < 32768
