"""The separator between cells and the decimal mark: the user's options, and their detection from the text.

`csv.Sniffer` cannot detect the separator: it prefers the comma even in `1,5;2,5`, and it fails on a table with one
malformed row, which needs an error that gives the row's line number.
"""

from collections import Counter
from collections.abc import Iterable
from functools import cache
from itertools import islice
from typing import NamedTuple

from ifsgen.data.tabular.cells import THOUSANDS_MARKS, is_missing, is_number, parse_cell
from ifsgen.data.tabular.delimited.records import create_reader, get_second_half, iter_lines
from ifsgen.errors import IfsgenError

# The options take names, because Hydra and the shell both interpret the characters themselves.
SEPARATOR_NAMES = {"comma": ",", "semicolon": ";", "tab": "\t", "\\t": "\t", "space": " ", "pipe": "|"}
DECIMAL_MARK_NAMES = {"comma": ",", "point": ".", ",": ",", ".": "."}

# In order of preference. The comma is last, because it is the most likely to occur inside cells.
CANDIDATE_SEPARATORS = (";", "\t", "|", ",")
DEFAULT_SEPARATOR = ","  # for a single column
MIN_REGULAR_ROW_FRACTION = 0.9  # allows a few footnotes or malformed rows

# Detection uses a sample from the middle of the first lines, whose size limits its cost.
MAX_HEAD_LINES = 1000
MAX_SAMPLE_LINES = 30
MAX_SAMPLE_CHARACTERS = 10_000


class _SeparatorScore(NamedTuple):
    """How well a separator splits a sample. Scores are compared field by field, and the higher one is better.

    Attributes:
        is_regular: Whether `regular_row_fraction` is at least `MIN_REGULAR_ROW_FRACTION`.
        borders_quote: Whether the separator occurs next to a quote, as it does around a quoted cell.
        numeric_cell_fraction: The fraction of the present cells that are numbers.
        regular_row_fraction: The fraction of the rows that have the most common number of cells above one.
    """

    is_regular: bool
    borders_quote: bool
    numeric_cell_fraction: float
    regular_row_fraction: float


def resolve_separator(option: str | None) -> str | None:
    """Return the character that the value of `data.separator` specifies, or None if it is unset."""
    if option is None:
        return None
    separator = SEPARATOR_NAMES.get(option, option)
    if len(separator) != 1 or separator in '"\r\n':
        raise IfsgenError(f"data.separator is {option!r}; give comma, semicolon, tab, space, pipe or one character.")
    return separator


def resolve_decimal_mark(option: str | None) -> str | None:
    """Return the character that the value of `data.decimal` specifies, or None if it is unset."""
    if option is None:
        return None
    if option not in DECIMAL_MARK_NAMES:
        raise IfsgenError(f"data.decimal is {option!r}; give point or comma.")
    return DECIMAL_MARK_NAMES[option]


def detect_separator(content: bytes) -> str:
    r"""Return the separator that splits UTF-8 `content` into rows of equal length with the most numbers.

    >>> detect_separator(b"x;y\n1,5;2,5\n3,5;4,5\n")
    ';'
    """
    lines = _sample_lines(content)
    candidates = [separator for separator in CANDIDATE_SEPARATORS if any(separator in line for line in lines)]
    scores = {separator: _score_separator(lines, separator) for separator in candidates}
    best = max(candidates, key=scores.__getitem__, default=None)
    if not any(len(line.split()) > 1 for line in lines):
        return best or DEFAULT_SEPARATOR

    # Spaces also occur in text and dates. They are the separator only if they alone split the sample into nothing but
    # numbers, or if no other separator occurs and they yield some numbers.
    numeric_fraction = _score_separator(lines, " ").numeric_cell_fraction
    if best is None:
        return " " if numeric_fraction > 0 else DEFAULT_SEPARATOR
    return " " if numeric_fraction == 1 and scores[best].numeric_cell_fraction < 1 else best


def detect_decimal_mark(cells: Iterable[tuple[int, str]], separator: str, name: str) -> str:
    """Return the decimal mark that the majority of the unambiguous cells have, or `"."` if there is none.

    Args:
        cells: The line number and the text of cells from the numeric columns.
        separator: The table's separator.
        name: The file's path, for messages.

    Raises:
        IfsgenError: If a cell such as `1,234` is a number with either mark, and no other cell decides.
    """
    list_valid_marks = cache(_list_valid_decimal_marks)  # most columns repeat their values
    votes: Counter[str] = Counter()
    first_ambiguous = None
    for line_number, cell in cells:
        valid_marks = list_valid_marks(cell)
        # Periods separate thousands only in locales with decimal commas, whose files use semicolons.
        has_ambiguous_mark = "," in cell or ("." in cell and separator == ";")
        if len(valid_marks) == 1:
            votes[valid_marks[0]] += 1
        elif valid_marks and has_ambiguous_mark and first_ambiguous is None:
            first_ambiguous = f"line {line_number}: {cell!r}"

    if first_ambiguous and not votes:
        raise IfsgenError(
            f"{name}, {first_ambiguous} may contain a decimal mark or a thousands separator; "
            "specify the decimal mark with data.decimal=comma or data.decimal=point."
        )
    return "," if votes[","] > votes["."] else "."


def _list_valid_decimal_marks(cell: str) -> list[str]:
    return [mark for mark in THOUSANDS_MARKS if parse_cell(cell, mark).value is not None]


def _sample_lines(content: bytes) -> list[str]:
    """Return a few nonempty lines from below the titles. Only a single very long line is truncated."""
    head = [line for line in islice(iter_lines(content), MAX_HEAD_LINES) if line.strip()]
    text = "".join(get_second_half(head)[:MAX_SAMPLE_LINES])[:MAX_SAMPLE_CHARACTERS]
    complete_lines = text[: text.rfind("\n") + 1]
    return (complete_lines or text).splitlines(keepends=True)


def _score_separator(lines: list[str], separator: str) -> _SeparatorScore:
    # The reader is not strict, because the sample may start or end inside a quoted cell.
    rows = list(create_reader(lines, separator, strict=False))
    length_counts = Counter(len(cells) for cells in rows if len(cells) > 1)
    regular_row_fraction = max(length_counts.values(), default=0) / len(rows)

    present_cells = [cell for cells in rows for cell in cells if not is_missing(cell)]
    return _SeparatorScore(
        is_regular=regular_row_fraction >= MIN_REGULAR_ROW_FRACTION,
        borders_quote=any(f'"{separator}' in line or f'{separator}"' in line for line in lines),
        numeric_cell_fraction=sum(map(is_number, present_cells)) / max(1, len(present_cells)),
        regular_row_fraction=regular_row_fraction,
    )
