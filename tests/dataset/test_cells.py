import pytest
from hypothesis import given
from hypothesis import strategies as st

from vrambench.dataset.cells import flag, mebibytes, number, whole
from vrambench.errors import InputError


@pytest.mark.parametrize(
    ("read", "cell", "value"),
    [
        (number, "0,60", 0.6),
        (number, "0,125", 0.125),
        (number, "60%", 0.6),
        (number, "1.234,5", 1234.5),
        (number, "NaN", None),
        (whole, "40.960", 40960),
        (whole, "8.0", 8),
        (whole, "8.000", 8),
        (mebibytes, "33,108", 33108),
        (mebibytes, "33 108,5 MiB", 33108.5),
        (mebibytes, "", None),
        (flag, "FALSE", False),
        (flag, "", None),
    ],
)
def test_spellings(read, cell, value):
    assert read(cell, "c") == value


@pytest.mark.parametrize(
    ("read", "cell"), [(number, "1,234"), (number, "inf"), (whole, "1.5"), (mebibytes, "-1"), (flag, "maybe")]
)
def test_what_is_unclear_is_refused(read, cell):
    with pytest.raises(InputError, match=f"c is '{cell}'"):
        read(cell, "c")


@given(st.integers(0, 10**12), st.sampled_from([",", " ", "'", ""]))
def test_grouped_whole_numbers(value, mark):
    assert whole(f"{value:,}".replace(",", mark), "c") == value


@given(st.floats(0, 1e12))
def test_a_float_survives_as_python_prints_it(value):
    assert mebibytes(str(value), "c") == value
