"""Checks the planner's choices on described clusters."""

import re
from dataclasses import replace

import pytest

from llmrun.config.units import GIB, parse_size
from llmrun.planning.search import choice, reasons, setup_search, shortfall
from llmrun.planning.search.placement import PlacementConstraints
from llmrun.planning.search.placement_cost import Costs
from llmrun.planning.search.topology import Cluster, Node
from tests.support.described import ATTIC, DEN, ETHERNET, LAPTOP, WIFI, home, node, sizes_of


def place(model, cluster, **constraints):
    sizes = sizes_of(model)
    placement = choice.choose(sizes, cluster, PlacementConstraints(**constraints))
    costs = Costs(sizes, cluster, placement.setup)
    assert sum(count for _, count in placement.stages) == len(sizes.blocks)
    assert all(costs.bytes_on(*each) <= each.node.limit_bytes for each in costs.holdings(placement))
    return placement, reasons.predict(sizes, cluster, placement)


def test_a_dense_70b_fills_the_fastest_gpus_and_leaves_the_laptop_out():
    cluster = home(ATTIC, DEN, LAPTOP)
    placement, predicted = place("70B", cluster)
    blocks = dict(placement.stages)
    assert "CPU" not in blocks and "laptop" not in blocks and blocks["CUDA0"] == max(blocks.values())
    assert placement.output == "CUDA0" and placement.setup.ubatch_size < 512
    assert 38e9 / (0.7 * 1008e9) < 1 / predicted.decode_tokens_per_s < 38e9 / (0.7 * 347e9)
    assert re.match(r"adds [\d.]+ ms a token", reasons.why_unused(sizes_of("70B"), cluster, placement, LAPTOP))
    assert predicted.turn.total_s < place("70B", home())[1].turn.total_s / 2


def test_a_120b_moe_keeps_experts_in_ram_under_the_local_gpu_only():
    placement, predicted = place("120B MoE", home(ATTIC))
    first, blocks = placement.stages[0]
    assert first == "CUDA0" and 0 < placement.setup.cpu_experts <= blocks
    assert predicted.turn.total_s < place("120B MoE", home(ATTIC), cpu_experts=0)[1].turn.total_s


def test_a_120b_moe_on_one_pc_takes_large_ubatches_for_its_experts_in_ram():
    placement, predicted = place("120B MoE", home())
    assert placement.stages == (("CUDA0", 36),) and placement.setup.ubatch_size > 512
    assert predicted.turn.total_s < place("120B MoE", home(), cpu_experts=36)[1].turn.total_s


def test_a_120b_moe_spreads_over_four_machines_where_ram_is_short():
    placement, _ = place("120B MoE", home(ATTIC, DEN, LAPTOP, ram_gibibytes=4))
    assert {"CUDA0", "attic", "laptop"} <= set(dict(placement.stages))


def test_of_fifteen_devices_it_takes_the_near_ones_that_it_needs():
    near = [node(f"near{index}", "RTX 3060", ETHERNET, gibibytes=7) for index in range(9)]
    far = [node(f"far{index}", "RTX 3060", WIFI, gibibytes=7) for index in range(6)]
    mixed = sorted(near + far, key=lambda each: each.name[-1])
    placement, _ = place("70B", Cluster(node("CPU", "desktop CPU"), tuple(mixed)), context=4096)
    assert len(placement.stages) in (7, 8) and all(name.startswith("near") for name, _ in placement.stages)
    small = tuple(replace(each, cap_bytes=2.95 * GIB) for each in mixed)
    placement, _ = place("70B", Cluster(node("CPU", "desktop CPU"), small, host_takes_blocks=False), context=4096)
    assert len(placement.stages) == 14


@pytest.mark.parametrize(("gibibytes", "context"), [(80, 32768), (43, 16384), (38.8, 4096)])
def test_the_context_is_the_longest_that_costs_no_real_speed(gibibytes, context):
    cluster = Cluster(node("CPU", "desktop CPU"), (node("big", "RTX 3090", ETHERNET, gibibytes=gibibytes - 0.5),))
    assert place("70B", cluster)[0].setup.context == context
    assert place("70B", cluster, context=65536)[0].setup.context == 65536


def test_a_context_below_4096_is_a_last_resort():
    cluster = Cluster(node("CPU", "desktop CPU"), (node("big", "RTX 3090", ETHERNET, gibibytes=37.7),))
    assert place("70B", cluster)[0].setup.context >= 4096
    assert place("70B", replace(cluster, host_takes_blocks=False))[0].setup.context < 4096


def test_workers_that_share_a_memory_stay_inside_it_together():
    twins = [replace(node(name, "RTX 3090", ETHERNET, gibibytes=31), memory_pool="one") for name in "ab"]
    cluster = Cluster(node("CPU", "desktop CPU"), (*twins, ATTIC), host_takes_blocks=False)
    placement, _ = place("70B", cluster, context=4096)
    costs = Costs(sizes_of("70B"), cluster, placement.setup)
    assert (
        28 * GIB < sum(costs.bytes_on(*each) for each in costs.holdings(placement) if each.node.memory_pool) <= 30 * GIB
    )
    assert choice.choose(sizes_of("70B"), replace(cluster, others=tuple(twins)), PlacementConstraints()) is None


def test_a_worker_is_charged_for_its_graphs_against_its_ram_but_not_against_a_cap():
    def fits(**limits):
        cluster = Cluster(
            node("CPU", "desktop CPU"), (Node("w", remote=True, bytes_per_graph_node=1e6, **limits),), False
        )
        return setup_search.fits(sizes_of("70B"), cluster, PlacementConstraints(), 512)

    assert fits(room_bytes=50 * GIB, cap_bytes=37 * GIB) and not fits(room_bytes=37 * GIB)


def test_every_way_out_of_a_shortfall_works_and_is_tight():
    sizes = sizes_of("70B")
    cluster = Cluster(node("CPU", "desktop CPU"), (ATTIC, LAPTOP), host_takes_blocks=False)
    message = shortfall.explain(sizes, cluster, PlacementConstraints(40960), q8_share=17 / 32)

    def amount(pattern):
        return parse_size("", re.search(pattern.replace("SIZE", r"([\d.]+ [MG]iB)"), message)[1])

    def fits(sizes=sizes, cluster=cluster, context=40960):
        return setup_search.fits(sizes, cluster, PlacementConstraints(), context)

    context = int(re.search(r"-c (\d+)", message)[1])
    short = amount("short by SIZE")
    worker = amount("budget of SIZE")
    assert fits(context=context) and not fits(context=context + 512)
    for share, enough in ((1.05, True), (0.9, False)):
        assert fits(cluster=cluster.with_nodes(replace(ATTIC, room_bytes=ATTIC.room_bytes + share * short))) == enough
        assert fits(cluster=cluster.with_nodes(Node("new", share * worker, remote=True))) == enough
    quant_share = amount("quant, of SIZE") / sizes.weights_bytes
    assert fits(sizes.scaled(quant_share * 0.995)) and not fits(sizes.scaled(quant_share * 1.03))
    assert "saves 5.9 GiB\n" in message


def test_a_worker_on_the_same_memory_never_makes_a_model_fit_less():
    host = replace(node("CPU", "desktop CPU", gibibytes=39.8), memory_pool="ram")
    twin = replace(host, name="twin", remote=True, link=ETHERNET, bytes_per_graph_node=1e6, speed=ATTIC.speed)
    assert place("70B", Cluster(host, (twin,)), context=4096)[0].stages == (("CPU", 80),)


def test_a_worker_that_saves_next_to_nothing_is_left_out():
    sizes = sizes_of("70B")
    constraints = PlacementConstraints(4096)
    cluster = Cluster(node("CPU", "desktop CPU"), (node("small", "RTX 3090", ETHERNET, gibibytes=2.3),))
    assert "small" in dict(setup_search.fastest_at(sizes, cluster, constraints, 4096).placement.stages)
    placement = choice.choose(sizes, cluster, constraints)
    assert placement.stages == (("CPU", 80),)
    assert "would save only" in reasons.why_unused(sizes, cluster, placement, cluster.others[0])
