import pytest
from hypothesis import given
from hypothesis import strategies as st

from memkit import format_bytes, parse_bytes


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("24GiB", 24 * 2**30),
        ("24 GiB", 24 * 2**30),
        ("24\u00a0GiB ", 24 * 2**30),
        ("24GB", 24 * 10**9),
        ("24gb", 24 * 10**9),
        ("24g", 24 * 2**30),
        ("1.5gib", 3 * 2**29),
        (".5KiB", 512),
        ("2Mi", 2**21),
        ("0", 0),
        ("512 B", 512),
        (4096, 4096),
        ("9007199254740993", 2**53 + 1),
    ],
)
def test_sizes_parse_exactly(text, size):
    assert parse_bytes(text) == size


@pytest.mark.parametrize(
    "text", ["", "GiB", "-1GiB", -1, "1,5GiB", "1.5", "24Gb", "nan", "2 GiB 3"]
)
def test_a_malformed_or_ambiguous_size_is_refused_by_name(text):
    with pytest.raises(ValueError, match=repr(text)):
        parse_bytes(text)


@pytest.mark.parametrize("value", [None, True, 1.5])
def test_a_size_of_another_type_is_refused(value):
    with pytest.raises(TypeError, match="24GiB"):
        parse_bytes(value)


@pytest.mark.parametrize(
    ("size", "text"),
    [
        (0, "0 B"),
        (1023, "1023 B"),
        (1024, "1.00 KiB"),
        (2**30 - 1, "1.00 GiB"),
        (-(2**21), "-2.00 MiB"),
    ],
)
def test_sizes_are_shown_in_binary_units(size, text):
    assert format_bytes(size) == text


@given(st.integers(0, 2**55))
def test_a_formatted_size_reads_back_within_its_rounding(size):
    assert abs(parse_bytes(format_bytes(size)) - size) <= size * 0.0051
