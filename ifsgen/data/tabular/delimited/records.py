"""Splitting of delimited text into records, each with its line number."""

import csv
import io
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from ifsgen.errors import IfsgenError


class Record(NamedTuple):
    """The cells of one row, and the number of the line on which it starts, counting from 1."""

    line_number: int
    cells: list[str]


@dataclass(frozen=True)
class DelimitedText:
    """The content of a text table.

    Attributes:
        content: UTF-8 text with LF line endings.
        name: The file's path, for messages.
        separator: The character between cells. A space stands for any run of spaces and tabs.
        is_sheet: Whether the text was converted from a workbook. Line numbers are then the sheet's row numbers,
            even after a cell that contains line breaks.
    """

    content: bytes
    name: str
    separator: str
    is_sheet: bool = False

    def iter_rows(self) -> Iterator[tuple[int, list[str]]]:
        """Yield the line number and the cells of every row, including empty ones, as plain tuples for speed.

        Raises:
            IfsgenError: If the quoting is invalid.
        """
        # Without `strict`, an unclosed quote would silently absorb all the following rows.
        reader = create_reader(iter_lines(self.content), self.separator, strict=True)
        line_number = 1
        try:
            for cells in reader:
                yield line_number, cells
                line_number = line_number + 1 if self.is_sheet else reader.line_num + 1
        except csv.Error as error:
            raise IfsgenError(
                f"{self.name}, line {line_number}: {error}; check the quotes on that line, and data.separator."
            ) from None

    def iter_records(self) -> Iterator[Record]:
        """Yield the rows that are not empty."""
        return (Record(line_number, cells) for line_number, cells in self.iter_rows() if not is_empty(cells))


def iter_lines(content: bytes) -> Iterator[str]:
    """Decode UTF-8 `content` line by line, without copying all of it."""
    return io.TextIOWrapper(io.BytesIO(content), "utf-8")


def create_reader(lines: Iterable[str], separator: str, strict: bool) -> Any:
    """Create a `csv.reader` that ignores the spaces after each separator."""
    if separator == " ":
        # Columns that are aligned with spaces may also be padded with tabs, and at both ends of a line.
        lines = (line.replace("\t", " ").strip() + "\n" for line in lines)
    return csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict)


def is_empty(cells: list[str]) -> bool:
    """Return whether `cells` contain only whitespace."""
    return not "".join(cells).strip()


def get_second_half[T](items: list[T]) -> list[T]:
    """Return the second half of the first lines or rows of a file, which is past any titles and headers."""
    return items[len(items) // 2 :]
