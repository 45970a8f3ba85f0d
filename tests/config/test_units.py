import pytest

from llmrun import ArgumentError
from llmrun.config.units import parse_size


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ("6G", 6 * 2**30),
        ("500m", 500 * 2**20),
        ("1.5 GiB", 3 * 2**29),
        ("2KB", 2048),
        ("0", 0),
        ("300000", 300000),
        (6, 6),
    ],
)
def test_sizes(value, expected):
    assert parse_size("cap", value) == expected


@pytest.mark.parametrize("value", ["6", "-1G", "G", "1e9", "6X", "", "nan", -1, 1.5, True, None])
def test_what_is_no_size_is_refused(value):
    with pytest.raises(ArgumentError, match="cap must be"):
        parse_size("cap", value)
