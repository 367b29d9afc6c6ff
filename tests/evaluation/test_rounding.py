"""A formatted bound is still a bound."""

import pytest

from ifsgen.evaluation.rounding import format_contraction_constant, format_lower_bound, format_upper_bound


@pytest.mark.parametrize(
    ("value", "expected"), [(0.12301, "0.124"), (0.25, "0.25"), (12301, "12400"), (1.001e-9, "1.01e-9"), (0, "0")]
)
def test_upper_bound_is_rounded_up(value, expected):
    assert format_upper_bound(value) == expected


def test_lower_bound_is_rounded_down():
    assert format_lower_bound(0.12399) == "0.123"


def test_contraction_constant_is_rounded_up_but_stays_below_1():
    assert format_contraction_constant(0.999951) == "0.99996"
