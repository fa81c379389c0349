import pytest

from gpurun.core import units


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        ("90s", 90),
        ("1h30m", 5400),
        ("1h 30m", 5400),
        ("1.5 Hours", 5400),
        ("12:00:00", 43200),
        ("250ms", 0.25),
    ],
)
def test_durations(text, seconds):
    assert units.parse_duration(text) == seconds
    assert units.parse_duration(units.format_duration(seconds)) == seconds


@pytest.mark.parametrize(
    ("text", "cause"),
    [("60", "needs a unit"), ("1:30", "1h30m or 1m30s"), ("-5s", "not a duration"), ("5 parsecs", "not a")],
)
def test_bad_durations(text, cause):
    with pytest.raises(units.UnitError, match=cause):
        units.parse_duration(text)


@pytest.mark.parametrize("text", ["16GB", "16 GiB", "16Gi", "16g", "16384MiB"])
def test_sizes_as_people_write_them(text):
    assert units.parse_size(text) == 16 << 30


def test_a_size_needs_a_unit():
    with pytest.raises(units.UnitError, match="needs a unit"):
        units.parse_size("16")


def test_money():
    assert [units.parse_money(text) for text in ("5", "$5.00", "5 USD", "$1,200")] == [5, 5, 5, 1200]
    with pytest.raises(units.UnitError):
        units.parse_money("5,50")
    shown = [units.format_money(amount) for amount in (0, 0.0042, 0.597, 1200, -2)]
    assert shown == ["$0.00", "$0.0042", "$0.60", "$1,200.00", "-$2.00"]
