"""Checks what the planner makes of workers that compute at the same time, on described clusters."""

from dataclasses import replace

import pytest

from llmrun.planning.search import choice, reasons, setup_search
from llmrun.planning.search.placement import Placement, PlacementConstraints, Setup
from llmrun.planning.search.placement_cost import Costs
from llmrun.planning.search.setup_search import Aim
from llmrun.planning.search.topology import Cluster, Link
from tests.support.described import ATTIC, DEN, LAPTOP, PCIE, WIFI, home, node, paced, sizes_of

GIGABIT = Link(2e-3, 125e6, 125e6)
ARITHMETIC = (1800, 4)  # MB/s and GFLOPS
LIKE_A_GPU = (450, 20)
ONE_THREAD = (10_000, 60)


def workers(count, pace, link=GIGABIT):
    """Returns equal workers, with a host that is ten times as fast but may hold no blocks."""
    host = paced("CPU", *(10 * each for each in pace))
    return Cluster(host, tuple(paced(f"w{index}", *pace, link) for index in range(count)), host_takes_blocks=False)


def place(model, cluster, **constraints):
    return choice.choose(sizes_of(model), cluster, PlacementConstraints(**constraints))


def times(model, cluster, placement):
    return Costs(sizes_of(model), cluster, placement.setup).times(placement)


def share(slowest, blocks):
    """Returns the time of a 2,000-token prompt over that on one device. Its first 64 tokens pass every block."""
    return (64 + (2000 - 64) * slowest / blocks) / 2000


def first_token_s(cluster, model="360M", cpu_experts=0, **blocks):
    return times(model, cluster, Placement(tuple(blocks.items()), Setup(4096, 512, "CPU", cpu_experts))).first_token_s


@pytest.mark.parametrize("sends_top_logits", [False, True])
def test_workers_bound_by_arithmetic_are_all_used_and_the_last_has_the_output_and_fewer_blocks(sends_top_logits):
    cluster = workers(4, ARITHMETIC)
    cluster = cluster.with_nodes(*(replace(each, sends_top_logits=sends_top_logits) for each in cluster.others))
    placement = place("360M", cluster)
    assert [count for _, count in placement.stages] == [9, 9, 9, 5]
    assert placement.output == placement.stages[-1][0]


def test_given_stages_stay_and_their_last_worker_gets_the_output():
    stages = tuple((f"w{index}", 8) for index in range(4))
    placement = place("360M", workers(4, ARITHMETIC), stages=stages)
    assert placement.stages == stages and placement.output == "w3"


def test_four_workers_like_gpus_read_a_prompt_three_times_as_fast_as_one():
    def prefill_tokens_per_s(count):
        cluster = workers(count, LIKE_A_GPU)
        placement = place("135M", cluster)
        assert len(placement.stages) == count
        turn = reasons.predict(sizes_of("135M"), cluster, placement).turn
        return turn.prompt_tokens / turn.first_token_s

    assert 3 < prefill_tokens_per_s(4) / prefill_tokens_per_s(1) < 30 / 8  # the slowest has 8 of the 30 blocks


@pytest.mark.parametrize("round_trip_s", [1e-3, 3e-3, 5e-3])
def test_a_worker_that_shortens_the_wait_by_a_fifth_is_taken_whatever_noise_its_round_trip_has(round_trip_s):
    cluster = workers(4, LIKE_A_GPU, replace(GIGABIT, round_trip_s=round_trip_s))
    assert len(place("135M", cluster).stages) == 4


@pytest.mark.parametrize("stages", [(), (("w0", 15), ("w1", 15))])
@pytest.mark.parametrize("gigaflops", [30, 45, 60])
def test_over_wifi_the_output_stays_on_the_host(stages, gigaflops):
    pace = (ONE_THREAD[0], gigaflops)
    cluster = workers(2, pace, WIFI).with_nodes(paced("CPU", *pace))
    assert place("135M", cluster, stages=stages).output == "CPU"


def test_a_worker_that_sends_only_the_top_logits_may_have_the_output_over_wifi():
    cluster = workers(2, ONE_THREAD, WIFI).with_nodes(paced("CPU", *ONE_THREAD))
    cluster = cluster.with_nodes(*(replace(each, sends_top_logits=True) for each in cluster.others))
    assert place("135M", cluster, stages=(("w0", 15), ("w1", 15))).output == "w1"


def test_a_model_that_fits_a_fast_local_gpu_stays_there():
    cluster = home(ATTIC, DEN, LAPTOP, node("far", "RTX 4090", WIFI))
    placement = place("8B", cluster)
    assert placement.stages == (("CUDA0", 32),)
    for worker in cluster.others[1:]:
        assert "ms a token" in reasons.why_unused(sizes_of("8B"), cluster, placement, worker)


def test_one_user_is_not_slowed_much_for_the_sake_of_others():
    sizes = sizes_of("360M")
    # A prompt costs these next to nothing, and each further user's attention costs much.
    cluster = workers(2, (20_000, 10_000), Link(0.05, 1e10, 1e10))
    slow_attention = replace(cluster.others[0].speed, per_attention_mac=1.5e-9)
    cluster = cluster.with_nodes(*(replace(each, speed=slow_attention) for each in cluster.others))
    for_company = setup_search.fastest_at(sizes, cluster, PlacementConstraints(), 8192, Aim.COMPANY).placement
    placement = place("360M", cluster)
    assert len(for_company.stages) == 2 and len(placement.stages) == 1
    assert times("360M", cluster, for_company).per_token_s > 1.15 * times("360M", cluster, placement).per_token_s


def test_a_prompt_goes_at_the_pace_of_the_slowest_worker():
    cluster = workers(3, ARITHMETIC)
    alone_s = first_token_s(cluster, w0=32)
    for blocks in ((16, 8, 8), (8, 16, 8), (8, 8, 16)):
        stages = dict(zip(("w0", "w1", "w2"), blocks, strict=True))
        assert first_token_s(cluster, **stages) == pytest.approx(alone_s * share(16, 32), rel=0.01)


def test_a_round_trip_delays_a_prompt_only_once():
    near_s = first_token_s(workers(2, ARITHMETIC, replace(GIGABIT, round_trip_s=0)), w0=16, w1=16)
    far_s = first_token_s(workers(2, ARITHMETIC, replace(GIGABIT, round_trip_s=0.1)), w0=16, w1=16)
    assert far_s - near_s == pytest.approx(0.2)


def test_the_devices_of_one_worker_take_turns():
    cluster = workers(2, ARITHMETIC)
    cluster = cluster.with_nodes(*(replace(each, worker="both") for each in cluster.others))
    assert first_token_s(cluster, w0=16, w1=16) == pytest.approx(first_token_s(cluster, w0=32), rel=0.01)
    assert len(place("360M", cluster).stages) == 1


def test_all_before_a_local_stage_is_serial():
    cluster = workers(2, ARITHMETIC).with_nodes(paced("CPU", *ARITHMETIC))
    alone_s = first_token_s(cluster, w0=32)
    assert first_token_s(cluster, CPU=8, w0=12, w1=12) == pytest.approx(alone_s * share(12, 32), rel=0.02)
    assert first_token_s(cluster, w0=12, CPU=8, w1=12) == pytest.approx(alone_s * share(20, 32), rel=0.02)
    assert first_token_s(cluster, w0=12, w1=12, CPU=8) == pytest.approx(alone_s, rel=0.02)


def test_a_worker_with_experts_in_ram_is_waited_for():
    cluster = workers(2, ARITHMETIC)

    def with_experts(count):
        return first_token_s(cluster, "120B MoE", count, w0=18, w1=18)

    # With 18, the second worker runs beside the first. With one more, the host computes on its results too.
    assert with_experts(19) > 1.2 * with_experts(18)


def test_local_devices_come_before_workers():
    cluster = Cluster(node("CPU", "desktop CPU"), (ATTIC, node("CUDA0", "RTX 3060", PCIE), DEN), False)
    assert place("70B", cluster).stages[0][0] == "CUDA0"


def test_the_ubatch_leaves_the_engine_its_choice_of_piece_unless_it_is_set():
    assert place("360M", workers(4, ARITHMETIC)).setup.ubatch_size == 512
    assert place("360M", workers(4, ARITHMETIC), ubatch_size=32).setup.ubatch_size == 32
