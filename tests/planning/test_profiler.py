"""Checks how a link's cached figures are combined with the short check at each load."""

import pytest

from llmrun.planning.profile.profiler import checked_link
from llmrun.planning.search.topology import Link
from tests.support.described import ETHERNET, WIFI


@pytest.mark.parametrize("factor", [0.4, 0.9, 1.1, 2.5])
def test_a_noisy_check_leaves_the_cached_rates(factor):
    check = Link(0.001, factor * ETHERNET.up_bytes_per_s, factor * ETHERNET.down_bytes_per_s)
    assert checked_link(ETHERNET, check) == Link(0.001, ETHERNET.up_bytes_per_s, ETHERNET.down_bytes_per_s)


def test_a_rate_that_only_an_overestimated_round_trip_explains_is_not_believed():
    assert checked_link(ETHERNET, Link(0.005, 5e10, 5e10)).up_bytes_per_s == ETHERNET.up_bytes_per_s


def test_a_move_between_ethernet_and_wifi_is_noticed():
    assert checked_link(ETHERNET, WIFI) == WIFI
    # A faster rate is taken at its lower bound, with the round trip counted in.
    assert 0.8 < checked_link(WIFI, ETHERNET).up_bytes_per_s / ETHERNET.up_bytes_per_s < 1
