"""Format values for one-line notes and error messages."""

from collections.abc import Sequence

import numpy as np

# A library's message is quoted inside one of ours, which must still fit on a few terminal lines.
MAX_ERROR_LENGTH = 120


def format_list(items: Sequence[object] | np.ndarray, max_count: int = 5) -> str:
    """Join the first `max_count` items with commas, and count the others.

    >>> format_list(["a", "b", "c", "d"], max_count=2)
    'a, b and 2 more'
    """
    text = ", ".join(str(item) for item in items[:max_count])
    if len(items) <= max_count:
        return text
    return f"{text} and {len(items) - max_count:,} more"


def format_count(count: int, noun: str) -> str:
    """Format `count` with `noun`, which must form its plural with "s".

    >>> format_count(1, "row"), format_count(1200, "row")
    ('1 row', '1,200 rows')
    """
    suffix = "" if count == 1 else "s"
    return f"{count:,} {noun}{suffix}"


def format_error(error: BaseException) -> str:
    """Return the message of `error` on one line, truncated and without a final period."""
    message = getattr(error, "strerror", None) or str(error) or type(error).__name__
    return " ".join(message.split())[:MAX_ERROR_LENGTH].rstrip(".")
