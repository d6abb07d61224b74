import pytest
import rfc8785
from hypothesis import example, given
from hypothesis import strategies as st

from vrambench.files.schema import canonical_json

numbers = st.integers(1 - 2**53, 2**53 - 1) | st.floats(allow_nan=False, allow_infinity=False)
values = st.recursive(
    st.none() | st.booleans() | numbers | st.text(),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.text(max_size=3), inner, max_size=4),
)


@given(values)
@example(
    [sign * digits * 10.0**power for sign in (1, -1) for digits in (0, 1, 1.25) for power in range(-9, 24)]
)
@example({"\U0001f600": 1, "\ufb33": 2, '\x7f\x1f"\\': 3})
def test_canonical_json_is_that_of_rfc_8785(value):
    assert canonical_json(value).encode() == rfc8785.dumps(value)


@pytest.mark.parametrize("value", [float("nan"), float("inf"), 2**53, {1, 2}])
def test_what_json_cannot_hold_exactly_is_refused(value):
    with pytest.raises(ValueError, match="no canonical"):
        canonical_json([value])
