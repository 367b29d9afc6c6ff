"""Conversion of dates, times of day and durations to float64 seconds and back, and inference of their text format.

A date is encoded as the seconds since 1970-01-01, and a missing value as NaN. A date in a time zone is encoded by its
local time, so that the hour of the day is preserved.
"""

from __future__ import annotations

import re
import warnings
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    import pandas as pd

SECONDS_PER_HOUR = 3600
SECONDS_PER_DAY = 86_400
MICROSECONDS_PER_SECOND = 1e6
MAX_SECOND_DECIMALS = 6  # timestamps are decoded with microsecond resolution
NAT_INTEGER = np.iinfo(np.int64).min  # NumPy's representation of NaT

COMPACT_DATE_FORMAT = "%Y%m%d"
FRACTIONAL_TIME_FORMAT = "%H:%M:%S.%f"
TIME_FORMATS = ("%H:%M", "%H:%M:%S", FRACTIONAL_TIME_FORMAT, "%I:%M %p", "%I:%M:%S %p")
MONTH_FORMATS = ("%Y-%m", "%m/%Y", "%b %Y", "%B %Y", "%b-%y")
DATE_FORMATS = (
    *("%m-%d-%Y", "%d-%m-%Y", "%m-%d-%y", "%d-%m-%y"),
    *("%m/%d/%Y", "%d/%m/%Y", "%m/%d/%y", "%d/%m/%y"),
    *("%d.%m.%Y", "%m.%d.%Y", "%d.%m.%y", "%m.%d.%y"),
    *("%Y-%m-%d", "%Y/%m/%d", "%Y.%m.%d"),
    *("%d-%b-%y", "%d-%b-%Y", "%d %b %Y", "%d %B %Y", "%b %d, %Y", "%B %d, %Y"),
)

DATE_LIKE_PATTERN = re.compile(r"\d[-/.]\d|\d:\d\d|\d[- ][A-Za-z]{3}|[A-Za-z]{3}[- ]\d")
UTC_OFFSET_PATTERN = re.compile(r"(?<=:\d\d)(?:\.\d+)?(?P<offset> ?(?:Z|UTC|[+-]\d\d:?\d\d))$")
DURATION_PATTERN = re.compile(r"-?(\d+ days?,? \+?)?\d+:[0-5]\d:[0-5]\d(\.\d+)?")
TIME_OF_DAY_PATTERN = re.compile(r"([01]?\d|2[0-3]):.*")

# Parsing is slow, so the candidate formats come from a sample, and are tried on a smaller one before the whole column.
SAMPLE_SIZE = 200
PROBE_SIZE = 8


def get_time_zone(dtype: Any) -> Any:
    """Return the time zone of a NumPy, pandas or Arrow `dtype`, or None. Arrow's `date32` and `date64` have none."""
    return getattr(getattr(dtype, "pyarrow_dtype", dtype), "tz", None)


def to_seconds(column: pd.Series) -> np.ndarray:
    """Convert a Series of timestamps or timedeltas to seconds."""
    import pandas as pd

    if column.dtype.kind == "m":
        return column.dt.total_seconds().to_numpy(np.float64, na_value=np.nan)
    timestamps = pd.DatetimeIndex(column).tz_localize(None).to_numpy().astype("datetime64[us]")
    return np.where(np.isnat(timestamps), np.nan, timestamps.view(np.int64) / MICROSECONDS_PER_SECOND)


def to_timestamps(seconds: np.ndarray) -> pd.DatetimeIndex:
    """Convert `seconds` to timestamps without a time zone."""
    import pandas as pd

    return pd.DatetimeIndex(_to_microseconds(seconds).view("datetime64[us]"))


def to_timedeltas(seconds: np.ndarray) -> pd.TimedeltaIndex:
    """Convert `seconds` to timedeltas."""
    import pandas as pd

    return pd.TimedeltaIndex(_to_microseconds(seconds).view("timedelta64[us]"))


def parse_timestamps(cells: pd.Series, date_format: str) -> np.ndarray:
    """Parse text `cells` to seconds, with NaN where a cell does not match `date_format`.

    A format with `%z` converts the dates to UTC.
    """
    import pandas as pd

    seconds = to_seconds(pd.to_datetime(cells, format=date_format, errors="coerce", utc="%z" in date_format))
    # Many programs omit the fraction of a whole second.
    if "%f" in date_format and np.isnan(seconds).any():
        whole_seconds = parse_timestamps(cells, date_format.replace(".%f", ""))
        seconds = np.where(np.isnan(seconds), whole_seconds, seconds)
    return seconds


def format_timestamps(seconds: np.ndarray, date_format: str, decimals: int | None) -> np.ndarray:
    """Format `seconds` as an object array of strings, with None for missing values.

    Args:
        seconds: The encoded dates, of shape `(row_count,)`.
        date_format: A `strftime` format.
        decimals: The number of digits for `%f`. None and 0 give all six.
    """
    distinct_seconds, inverse_indices = np.unique(seconds, return_inverse=True)
    timestamps = to_timestamps(distinct_seconds).tz_localize("UTC")

    prefix_format, fraction_format, suffix_format = date_format.partition("%f")
    text = timestamps.strftime(prefix_format)
    if fraction_format:
        text = text + timestamps.strftime(fraction_format).str[: decimals or MAX_SECOND_DECIMALS]
    if suffix_format:
        text = text + timestamps.strftime(suffix_format)
    return np.where(np.isnan(distinct_seconds), np.array(None), text.to_numpy(object))[inverse_indices]


def is_duration_column(cells: pd.Series) -> bool:
    """Return whether all `cells` are like `26:05:00` or `1 days 02:05:00`, and some cannot be a time of day."""
    return all(map(DURATION_PATTERN.fullmatch, cells)) and not all(map(TIME_OF_DAY_PATTERN.fullmatch, cells))


def infer_date_formats(cells: pd.Series) -> list[str]:
    """Find the format that parses the most of the distinct text `cells`.

    Returns:
        No format if none parses more than half of the cells. Two formats if the order of day and month is ambiguous.
        Otherwise one format.
    """
    sample = _subsample(cells, SAMPLE_SIZE)
    if sum(bool(DATE_LIKE_PATTERN.search(cell)) for cell in sample) <= len(sample) / 2:
        return []

    probe = _subsample(sample, PROBE_SIZE)
    seconds_by_format = {
        date_format: parse_timestamps(cells, date_format)
        for date_format in _list_candidate_formats(sample)
        if np.isfinite(parse_timestamps(probe, date_format)).mean() > 0.5
    }
    parsed_counts = {date_format: np.isfinite(seconds).sum() for date_format, seconds in seconds_by_format.items()}
    best_format = max(parsed_counts, key=parsed_counts.__getitem__, default=None)
    if best_format is None or parsed_counts[best_format] <= len(cells) / 2:
        return []

    # Dates with periods are day-first by convention, so `01.02.2024` is not ambiguous.
    day_first_format = re.sub(r"^%m([-/])%d", r"%d\1%m", best_format)
    is_ambiguous = parsed_counts.get(day_first_format) == parsed_counts[best_format] and not np.array_equal(
        seconds_by_format[day_first_format], seconds_by_format[best_format], equal_nan=True
    )
    return [best_format, day_first_format] if is_ambiguous else [best_format]


def _list_candidate_formats(sample: pd.Series) -> list[str]:
    """List the formats that `sample` may have, in order of preference.

    pandas' guess is only one candidate. It sees a single cell, so it cannot tell the order of day and month, and it
    recognizes neither times of day nor two-digit years.
    """
    import pandas as pd

    if sum(":" in cell for cell in sample) > len(sample) / 2:
        offset_format = _infer_offset_format(sample)
        time_formats = [time_format + offset_format for time_format in TIME_FORMATS]
        formats = time_formats + [date + gap + time for date in DATE_FORMATS for gap in " T" for time in time_formats]
    else:
        formats = [*DATE_FORMATS, *MONTH_FORMATS]

    # A format can match only if the sample contains its literal characters.
    characters = set("".join(sample))
    formats = [date_format for date_format in formats if set(re.sub("%.", "", date_format)) <= characters]

    with warnings.catch_warnings(action="ignore"):  # pandas warns if it guesses a day-first format
        guess = pd.tseries.api.guess_datetime_format(sample.iloc[0])
    # pandas takes an invalid month, as in 2024-13-01, for a day.
    if guess and "%Y" in guess and not guess.startswith("%Y-%d") and guess not in formats:
        formats.append(guess)
    return formats


def _infer_offset_format(sample: pd.Series) -> str:
    """Return the UTC offset that all cells share as literal text, which preserves local times, or else `%z`."""
    matches = map(UTC_OFFSET_PATTERN.search, sample)
    offsets = {match["offset"] if match else "" for match in matches}
    return offsets.pop() if len(offsets) == 1 else "%z"


def _subsample(cells: pd.Series, min_size: int) -> pd.Series:
    return cells.iloc[:: max(1, len(cells) // min_size)]


def _to_microseconds(seconds: np.ndarray) -> np.ndarray:
    microseconds = np.rint(np.nan_to_num(seconds) * MICROSECONDS_PER_SECOND).astype(np.int64)
    return np.where(np.isnan(seconds), NAT_INTEGER, microseconds)
