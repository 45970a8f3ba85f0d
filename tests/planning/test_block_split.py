"""Compares the search with trying every placement, on random clusters."""

import itertools
import math
import random
from dataclasses import replace

import pytest

from llmrun.planning.search import setup_search
from llmrun.planning.search.model_sizes import Block, ComputeBuffer, Sizes
from llmrun.planning.search.placement import Placement, PlacementConstraints, Setup
from llmrun.planning.search.placement_cost import Costs
from llmrun.planning.search.setup_search import Aim
from llmrun.planning.search.topology import Cluster, Link, Node, Speed


def random_sizes(rng):
    has_experts = rng.random() < 0.4

    def block():
        weights = rng.uniform(1e7, 5e7)
        expert_bytes = rng.uniform(5e7, 2e8)
        if not has_experts:
            expert_bytes = 0
        kv = rng.choice([0, 1024, 4096])
        picked = expert_bytes / 8
        return Block(
            weights_bytes=weights,
            expert_bytes=expert_bytes,
            kv_bytes_per_token=kv,
            nodes=20,
            views=12,
            read_bytes=weights,
            macs=2 * weights,
            expert_read_bytes=picked,
            expert_macs=2 * picked,
            attention_macs=2 * kv,
        )

    return Sizes(
        blocks=tuple(block() for _ in range(rng.randint(1, 7))),
        output=Block(6e7, nodes=3, read_bytes=6e7),
        input_bytes=6e7,
        tied_bytes=rng.choice([0, 6e7]),
        activation_bytes=4096,
        logits_bytes=200_000,
        outputs=8,
        device_compute=ComputeBuffer(4e4, 2),
        host_compute=ComputeBuffer(4e4, 2),
        trained_context=8192,
        experts_used=2 if has_experts else 0,
    )


def random_cluster(rng, sizes):
    def spread(low, high):
        return math.exp(rng.uniform(math.log(low), math.log(high)))

    def node(name, link, remote):
        # Decoding and prefill are drawn apart, so that devices trade one against the other.
        per_byte = spread(1e-11, 1e-10)
        per_mac = spread(1e-12, 1e-11)
        speed = Speed(2e-6, per_byte, per_mac, 0, per_byte, per_mac, shared_read_time=rng.choice([0, 1]))
        room = 1e8 + sizes.weights_bytes * rng.uniform(0.1, 1.2)
        cap = room * rng.choice([0.8, 2])
        graph_bytes = rng.choice([0, 1e5])
        takes_op_offload = name != "CPU" and not remote and rng.random() < 0.7
        penalty_s = rng.choice([0, 0.2])
        if remote:
            return Node(name, room, cap, speed, link, remote, graph_bytes, penalty_s=penalty_s)
        return Node(name, room, cap, speed, link, takes_op_offload=takes_op_offload)

    others = []
    for index in range(rng.randint(1, 4)):
        remote = rng.random() < 0.75
        rate = spread(2e7, 1e9)
        link = Link(spread(1e-4, 1e-2), rate, rate) if remote else Link(2e-5, 2e10, 2e10)
        others.append(node(f"d{index}", link, remote))
    host = node("CPU", Link(), remote=False)
    return Cluster(host, tuple(others), host_takes_blocks=rng.random() < 0.7, host_overlaps=rng.random() < 0.5)


def every_placement(sizes, cluster, setup):
    blocks = len(sizes.blocks)
    names = [node.name for node in (cluster.nodes if cluster.host_takes_blocks else cluster.others)]
    for count in range(1, len(names) + 1):
        for order in itertools.permutations(names, count):
            remote = [cluster.node(name).remote for name in order]
            if "CPU" not in order[1:] and remote == sorted(remote) and (setup.output or remote[-1]):
                for cuts in itertools.combinations(range(1, blocks), count - 1):
                    counts = [end - start for start, end in itertools.pairwise((0, *cuts, blocks))]
                    yield Placement(tuple(zip(order, counts, strict=True)), setup)


def can_be_pipelined(cluster, placement):
    names = [name for name, _ in placement.stages]
    return placement.output == names[-1] and all(cluster.node(name) in cluster.local_gpus for name in names)


def time_of(costs, placement, aim):
    return costs.in_company_s(placement) if aim is Aim.COMPANY else costs.times(placement).total_s


def brute_force(sizes, cluster, ubatch_size, aim):
    outputs = [None, *(node.name for node in cluster.nodes if not node.remote)]
    counts = range(len(sizes.blocks) + 1) if sizes.experts_used and cluster.host_takes_blocks else [0]
    best = math.inf
    sequences = PlacementConstraints().sequences_for(sizes)
    for output, cpu_experts, pipelined in itertools.product(outputs, counts, (False, True)):
        if pipelined and (cpu_experts or len(cluster.local_gpus) < 2):
            continue
        costs = Costs(sizes, cluster, Setup(4096, ubatch_size, output, cpu_experts, sequences, pipelined))
        for placement in every_placement(sizes, cluster, costs.setup):
            if pipelined and not can_be_pipelined(cluster, placement):
                continue
            if all(costs.fits(*each) for each in costs.holdings(placement)):
                best = min(best, time_of(costs, placement, aim))
    return best


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(12))
def test_the_search_prices_a_worker_with_several_devices_as_the_cost_model_does(seed):
    rng = random.Random(seed)
    sizes = random_sizes(rng)
    cluster = random_cluster(rng, sizes)
    lent = [replace(each, remote=True, takes_op_offload=False, worker="one") for each in cluster.others[:3]]
    small = [replace(each, room_bytes=1e8 + 0.6 * sizes.weights_bytes, cap_bytes=math.inf) for each in lent]
    cluster = cluster.with_nodes(*small)
    found = setup_search.fastest_at(sizes, cluster, PlacementConstraints(4096, 64), 4096, Aim.COMPANY)
    assert bool(found) == (brute_force(sizes, cluster, 64, Aim.COMPANY) < math.inf)
    if found:
        costs = Costs(sizes, cluster, found.placement.setup)
        assert setup_search.holds(costs, found.placement)
        assert found.total_s == pytest.approx(costs.in_company_s(found.placement), rel=1e-7)


def compare(seed):
    rng = random.Random(seed)
    sizes = random_sizes(rng)
    cluster = random_cluster(rng, sizes)
    ubatch_size = rng.choice([64, 128, 512, 2048])
    constraints = PlacementConstraints(4096, ubatch_size)
    aim = Aim.COMPANY if seed % 2 else Aim.TURN
    expected = brute_force(sizes, cluster, ubatch_size, aim)
    found = setup_search.fastest_at(sizes, cluster, constraints, 4096, aim)
    placement = found.placement if found else None
    assert setup_search.fits(sizes, cluster, constraints, 4096) == (expected < math.inf) == (placement is not None)
    if placement:
        costs = Costs(sizes, cluster, placement.setup)
        assert all(costs.fits(*each) for each in costs.holdings(placement))
        assert time_of(costs, placement, aim) == pytest.approx(expected, rel=1e-7)
        assert found.total_s == pytest.approx(expected, rel=1e-7)
    return placement


@pytest.mark.slow
def test_the_search_finds_what_brute_force_does():
    placements = [compare(seed) for seed in range(80)]
    found = [each for each in placements if each]
    # The clusters must be varied enough for that to mean something.
    assert len(found) < len(placements) and {1, 2, 3} <= {len(each.stages) for each in found}
    assert any(each.setup.cpu_experts for each in found)
    assert any(each.setup.pipelined for each in found)
    assert {None, "CPU", "d0"} <= {each.setup.output for each in found}
