import pytest

from kvrelay.units import parse_rate, parse_seconds, parse_size


@pytest.mark.parametrize("text", ["200Mbit", "200mbit", "200 Mbit/s", "200Mbps", "0.2Gbit", "25MB/s", "25000kB"])
def test_rates(text):
    assert parse_rate(text) == pytest.approx(25e6)


def test_sizes_and_times():
    assert list(map(parse_size, ["64MiB", "1kB", "4096", "2KiB"])) == [64 << 20, 1000, 4096, 2048]
    assert list(map(parse_seconds, ["40ms", "2.5s", 0.5])) == [0.04, 2.5, 0.5]


@pytest.mark.parametrize(
    ("parse", "text"),
    [(parse_rate, "200"), (parse_rate, "200M"), (parse_rate, "-1Mbit"), (parse_size, "big"), (parse_seconds, "1,5s")],
)
def test_what_is_ambiguous_is_refused_with_an_example(parse, text):
    with pytest.raises(ValueError, match="such as"):
        parse(text)
