"""Detection of the titles, the header and the first data row of a text table, from its first records."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from ifsgen.data.formatting import format_count, format_list
from ifsgen.data.tabular.cells import is_missing, is_number
from ifsgen.data.tabular.delimited.numeric_headers import MIN_COMPARED_ROWS, classify_first_row, is_second_header
from ifsgen.data.tabular.delimited.records import Record, get_second_half
from ifsgen.data.tabular.table_source import normalize_name
from ifsgen.errors import IfsgenError

# The size of the sample that determines which columns are numeric.
MAX_SAMPLE_CELLS = 20_000
MIN_SAMPLE_ROWS = 5
MIN_DATA_RUN_LENGTH = 3  # a single row with a number may be metadata above the header, such as `Year,2024`
COMPARED_ROW_FRACTION = 0.75  # the last rows of a short file may be totals, which would widen the range of the data
MAX_LISTED_CELLS = 3  # enough to identify a row in a message

FOOTNOTE_PATTERN = re.compile(r"[#*†]|[^\d:]+: ")
DATA_LIKE_PATTERN = re.compile(r"^\W*\d|\d[,;\t| ]+-?\d")


@dataclass
class Layout:
    """The structure of a text table.

    Attributes:
        header: The column names, if there are any.
        column_count: The number of cells in a data row.
        data_start: The index of the first data row among the nonempty records.
        notes: One-line messages for the user about what was skipped or assumed.
    """

    header: list[str] | None
    column_count: int
    data_start: int
    notes: list[str]


def detect_layout(records: list[Record], requested_columns: Sequence[str] | None, name: str) -> Layout:
    """Locate the header and the data, based on which columns contain numbers further down.

    Args:
        records: The first nonempty records of the file.
        requested_columns: The value of `data.columns`. A row that contains these names is preferred as the header.
        name: The file's path, for messages.

    Raises:
        IfsgenError: If there are no data rows, or the first row could be either a header or data.
    """
    return _LayoutDetector(records, requested_columns, name).detect()


def is_comment(cells: list[str], column_count: int) -> bool:
    """Return whether a row is a comment or a footnote, such as `Source: our survey`, and not a malformed data row."""
    first_cell = cells[0]
    # `#N/A` is a missing value, and three backticks enclose a table that was copied from Markdown.
    if len(cells) != column_count and first_cell.startswith(("#", "```")) and not is_missing(first_cell):
        return True

    is_single_cell = column_count > 1 and _get_trimmed_length(cells) == 1
    if not is_single_cell or " " not in first_cell.strip() or is_number(first_cell):
        return False
    # A data row that has lost its separators is also a single cell, but it contains numbers.
    return bool(FOOTNOTE_PATTERN.match(first_cell) or (len(cells) == 1 and not DATA_LIKE_PATTERN.search(first_cell)))


class _LayoutDetector:
    """The state that the steps of `detect_layout` share. Rows are identified by their index in `records`."""

    def __init__(self, records: list[Record], requested_columns: Sequence[str] | None, name: str) -> None:
        self.rows = [record.cells for record in records]
        self.line_numbers = [record.line_number for record in records]
        self.requested_columns = requested_columns
        self.name = name

        sample_size = max(MIN_SAMPLE_ROWS, MAX_SAMPLE_CELLS // len(self.rows[-1]))
        self.sample_rows = get_second_half(self.rows)[:sample_size]
        self.column_count = _find_mode(map(_get_trimmed_length, self.sample_rows))
        self.numeric_columns = [
            index
            for index in range(self.column_count)
            if _is_mostly_numeric([cells[index] for cells in self.sample_rows if index < len(cells)])
        ]

    def detect(self) -> Layout:
        if not self.numeric_columns:
            return self._detect_without_numeric_columns()
        run_start = self._find_numeric_run()
        header_candidates = self._find_header_candidates(run_start)
        if header_candidates:
            return self._detect_with_word_header(header_candidates)
        return self._detect_without_word_header(run_start)

    def _detect_without_numeric_columns(self) -> Layout:
        """Take the first full row as the header, unless most of its cells occur again in their columns."""
        first_row = next(row for row, cells in enumerate(self.rows) if _get_trimmed_length(cells) >= self.column_count)
        rows_below = self._get_full_rows_below(first_row)
        if not rows_below:
            raise IfsgenError(
                f"{self.name} has no rows below line {self.line_numbers[first_row]}; "
                "check its content, and data.separator."
            )

        columns_below = zip(*rows_below, strict=False)
        repeated_count = sum(cell in column for cell, column in zip(self.rows[first_row], columns_below, strict=False))
        if repeated_count > self.column_count / 2:
            return self._build_layout(header_row=None, data_start=first_row)
        return self._build_layout(header_row=first_row, data_start=first_row + 1)

    def _find_numeric_run(self) -> int:
        """Return the first of `MIN_DATA_RUN_LENGTH` consecutive rows with numbers, or else the last row."""
        for row in range(len(self.rows)):
            if all(map(self._has_numbers, self.rows[row : row + MIN_DATA_RUN_LENGTH])):
                return row
        return len(self.rows) - 1

    def _find_header_candidates(self, run_start: int) -> list[int]:
        """List the rows above `run_start` that have words, and no numbers, in the numeric columns."""
        candidates: list[int] = []
        for row in range(run_start):
            # Words below the first row that has only numbers are a typo in the data, not a second header.
            if candidates and self._has_numbers(self.rows[row]) and not self._has_words(self.rows[row]):
                break
            cells = self._get_header_cells(row)
            # A title that a spreadsheet padded with separators fills only the first column.
            is_full = len(cells) >= self.column_count and _get_trimmed_length(cells) > self.numeric_columns[-1]
            if is_full and self._has_words(cells) and not self._has_numbers(cells):
                candidates.append(row)
        return candidates

    def _detect_with_word_header(self, candidates: list[int]) -> Layout:
        """Select the best of the header `candidates`. The data starts below them all, and below any row of units."""
        data_start = candidates[-1] + 1
        if self._has_numbers(self.rows[data_start]) and is_second_header(*self._get_numeric_cells(data_start)):
            candidates = [*candidates, data_start]
            data_start += 1
        if all(_is_unit(cell) or cell.strip() in ("", "-") for cell in self.rows[data_start]):
            data_start += 1
        return self._build_layout(max(candidates, key=self._score_header), data_start)

    def _detect_without_word_header(self, run_start: int) -> Layout:
        """Start at the first row with numbers, which is either data or a header such as `2020,2021`."""
        first_row = next((row for row, cells in enumerate(self.rows) if self._has_numbers(cells)), run_start)
        if not self._is_numeric_header(first_row):
            return self._build_layout(header_row=None, data_start=first_row)

        layout = self._build_layout(header_row=first_row, data_start=first_row + 1)
        layout.notes.append(
            f"Read line {self.line_numbers[first_row]} of {self.name} as the header, although it contains numbers."
        )
        return layout

    def _is_numeric_header(self, row: int) -> bool:
        cells = self.rows[row]
        if not self._has_numbers(cells):
            return False
        if self._has_all_requested_names(cells) or self._is_pandas_default_header(cells):
            return True

        # `name,2020,2021` is a header, whereas `oops,0.25` is a data row with a typo.
        names = [cells[index].strip() for index in self.numeric_columns]
        if self._has_words(cells) and all(name.isdecimal() or name[:1].isalpha() for name in names):
            return True

        role = classify_first_row(*self._get_numeric_cells(row))
        # An ambiguous row is data if `data.columns` is set, because that option has not named its cells.
        if role == "ambiguous" and self.requested_columns is None:
            raise IfsgenError(
                f"{self.name}, line {self.line_numbers[row]}: {format_list(names, MAX_LISTED_CELLS)} may be a header "
                "or the first data row; add a line of names above it if it is data, or prefix each cell with a letter "
                "if it is a header."
            )
        return role == "header"

    def _has_all_requested_names(self, cells: list[str]) -> bool:
        """Return whether `cells` contain every entry of `data.columns`, and some entry cannot be an index."""
        entries = [str(entry) for entry in self.requested_columns or []]
        has_name = any(not entry.isdecimal() or int(entry) >= self.column_count for entry in entries)
        return has_name and self._count_requested_names(cells) == len(entries)

    def _is_pandas_default_header(self, cells: list[str]) -> bool:
        """Detect the header `0,1,2` of unnamed columns. Above integers, only an unnamed index column confirms it."""
        has_index_column = cells[0] == ""
        names = cells[1:] if has_index_column else cells
        if names != [str(index) for index in range(len(names))]:
            return False
        return has_index_column or any(
            is_number(cell) and not cell.strip().lstrip("-").isdecimal() for row in self.sample_rows for cell in row
        )

    def _score_header(self, row: int) -> tuple[int, int, int]:
        """Prefer the requested names, then more distinct names than a row of units or groups has, then a later row."""
        cells = self._get_header_cells(row)
        distinct_names = {normalize_name(cell) for cell in cells if cell.strip() and not _is_unit(cell)}
        return self._count_requested_names(cells), len(distinct_names), row

    def _count_requested_names(self, cells: list[str]) -> int:
        names = {normalize_name(cell) for cell in cells}
        return sum(normalize_name(str(entry)) in names for entry in self.requested_columns or [])

    def _build_layout(self, header_row: int | None, data_start: int) -> Layout:
        notes = []
        skipped_lines = [self.line_numbers[row] for row in range(data_start) if row != header_row]
        if skipped_lines:
            notes.append(
                f"Skipped {format_count(len(skipped_lines), 'line')} above the data in {self.name} "
                f"(line {format_list(skipped_lines)})."
            )

        if header_row is None:
            notes.append(f"Found no header in {self.name}: the data starts on line {self.line_numbers[data_start]}.")
            return Layout(None, _find_mode(map(len, get_second_half(self.rows))), data_start, notes)

        header = self._get_header_cells(header_row)
        column_count = max(self.column_count, _get_trimmed_length(header))
        return Layout(header[:column_count], column_count, data_start, notes)

    def _has_numbers(self, cells: list[str]) -> bool:
        """Return whether a row is full, is not a comment, and has a number in some numeric column."""
        if len(cells) < self.column_count or cells[0].startswith("# "):
            return False
        return any(is_number(cells[index]) for index in self.numeric_columns)

    def _has_words(self, cells: list[str]) -> bool:
        """Return whether a full row has a cell in some numeric column that is neither a number nor missing."""
        return any(not is_number(cells[index]) and not is_missing(cells[index]) for index in self.numeric_columns)

    def _get_header_cells(self, row: int) -> list[str]:
        """Return the cells of `row` without the `# ` that `numpy.savetxt` writes before a header."""
        cells = self.rows[row]
        if cells[0] == "#" and len(cells) > self.column_count:
            return cells[1:]
        return [cells[0].removeprefix("# "), *cells[1:]]

    def _get_full_rows_below(self, row: int) -> list[list[str]]:
        return [cells for cells in self.rows[row + 1 :] if len(cells) >= self.column_count]

    def _get_numeric_cells(self, row: int) -> tuple[list[str], list[list[str]]]:
        """Return the cells in the numeric columns of `row`, and of the rows with which to compare it."""
        rows_below = self._get_full_rows_below(row)
        compared_count = max(MIN_COMPARED_ROWS, int(COMPARED_ROW_FRACTION * len(rows_below)))
        cells_below = [[cells[index] for index in self.numeric_columns] for cells in rows_below[:compared_count]]
        return [self.rows[row][index] for index in self.numeric_columns], cells_below


def _is_mostly_numeric(cells: list[str]) -> bool:
    """Return whether at least half of the present cells are numbers, so that the others are typos and not labels."""
    present_cells = [cell for cell in cells if not is_missing(cell)]
    return bool(present_cells) and sum(map(is_number, present_cells)) >= len(present_cells) / 2


def _is_unit(cell: str) -> bool:
    """Detect a unit such as `(m)` or `[s]`. In contrast, `(314.70)` is a negative number."""
    return cell.strip().startswith(("(", "[")) and not is_number(cell.strip("()[] "))


def _get_trimmed_length(cells: list[str]) -> int:
    """Return the number of cells without the empty ones at the end."""
    return max((index + 1 for index, cell in enumerate(cells) if cell.strip()), default=0)


def _find_mode(lengths: Iterable[int]) -> int:
    return Counter(lengths).most_common(1)[0][0]
