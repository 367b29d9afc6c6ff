"""Format bounds as text, rounding outwards so that the printed number is still a bound."""

from decimal import ROUND_CEILING, ROUND_FLOOR, Context

# The decimal exponents that are written without scientific notation.
FIXED_POINT_EXPONENTS = range(-6, 9)
# The significant digits tried for a contraction constant. 17 tell any float64 below 1 from 1.
CONTRACTION_DIGITS = range(4, 18)


def format_upper_bound(value: float, digits: int = 3) -> str:
    """Format `value`, rounded up to `digits` significant digits."""
    return _format_rounded(value, digits, ROUND_CEILING)


def format_lower_bound(value: float, digits: int = 3) -> str:
    """Format `value`, rounded down to `digits` significant digits."""
    return _format_rounded(value, digits, ROUND_FLOOR)


def format_contraction_constant(constant: float) -> str:
    """Format a `constant` below 1, rounded up to the fewest digits (at least four) that keep it below 1."""
    candidates = (format_upper_bound(constant, digits) for digits in CONTRACTION_DIGITS)
    return next(text for text in candidates if text != "1")


def _format_rounded(value: float, digits: int, rounding: str) -> str:
    rounded = Context(prec=digits, rounding=rounding).create_decimal(repr(float(value))).normalize()
    return f"{rounded:f}" if rounded.adjusted() in FIXED_POINT_EXPONENTS else f"{rounded:e}"
