"""The origin of a table: its header, the user's column options, and how messages refer to its rows and columns."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ifsgen.data.formatting import format_count, format_list
from ifsgen.data.tabular.schema import COLUMN_KINDS
from ifsgen.errors import UNQUOTED_KEY_PATTERN, IfsgenError, format_override

IGNORE_TYPE = "ignore"  # the value in `data.types` that excludes a column
DATE_FORMAT_PATTERN = re.compile(r"([^%]*%[aAbBdfHIjmMpSyYz])+[^%]*")
# Messages are one line, so they truncate lists of column names.
MAX_LISTED_COLUMNS = 10
MAX_LISTED_CHOICES = 20


@dataclass
class TableSource:
    """The metadata that accompanies a DataFrame from its reader to `frames.build_dataset`.

    Columns are identified by their index in the source, because names may be duplicated or absent.

    Attributes:
        name: The file's path, or a description of the data, for messages.
        column_count: The number of columns in the source, selected or not.
        header: The column names, if the source has any.
        requested_columns: The value of `data.columns`: names or indices. None selects all columns.
        types: The value of `data.types`: a kind, a date format or `IGNORE_TYPE` for each name or index.
        from_file: Whether the table is from a file. If not, messages suggest Python arguments instead of overrides.
        is_text: Whether the table is from delimited text or a workbook. Its cells then have no dtypes of their own,
            and messages give line numbers instead of row indices.
        notes: One-line messages for the user, to which each step of reading appends.
        raw_cells: The first cells of each numeric text column as written, which show padding such as `3.20`.
    """

    name: str
    column_count: int
    header: list[str] | None = None
    requested_columns: Sequence[str] | None = None
    types: Mapping[Any, str] | None = None
    from_file: bool = True
    is_text: bool = False
    notes: list[str] = field(default_factory=list)
    raw_cells: dict[int, list[str]] = field(default_factory=dict)

    def select_columns(self) -> list[int]:
        """Return the indices of `requested_columns`, or of all columns, and add a note that lists the others.

        Raises:
            IfsgenError: If `requested_columns` is empty, or has an unknown, ambiguous or duplicate entry.
        """
        if self.requested_columns is None:
            return list(range(self.column_count))
        if not self.requested_columns:
            raise IfsgenError("data.columns is empty; name at least one column, or omit it to use all columns.")

        selected = [self._find_column(str(name), "data.columns") for name in self.requested_columns]
        if len(set(selected)) < len(selected):
            raise IfsgenError(f"data.columns={list(self.requested_columns)} names a column twice; name each once.")

        excluded = sorted(set(range(self.column_count)) - set(selected))
        if excluded:
            self.notes.append(
                f"Excluded {format_count(len(excluded), 'column')} of {self.name}: "
                f"{self.format_column_names(excluded, MAX_LISTED_COLUMNS)}."
            )
        return selected

    def resolve_types(self, selected_columns: Sequence[int]) -> dict[int, str]:
        """Return `types`, keyed by column index.

        Raises:
            IfsgenError: If a type is unknown, or its column is not in `selected_columns`.
        """
        option = "data.types" if self.from_file else "types"
        types_by_index = {}
        for name, column_type in (self.types or {}).items():
            if column_type not in (*COLUMN_KINDS, IGNORE_TYPE) and not DATE_FORMAT_PATTERN.fullmatch(column_type):
                raise IfsgenError(
                    f"{option} gives {name!r} the unknown type {column_type!r}; choose among "
                    f"{', '.join(COLUMN_KINDS)} and {IGNORE_TYPE}, or give a date format such as %d/%m/%Y."
                )
            index = self._find_column(str(name), option)
            if index not in selected_columns:
                raise IfsgenError(f"{option} names {name!r}, which is not among the selected columns; remove it.")
            types_by_index[index] = column_type
        return types_by_index

    def get_column_name(self, index: int) -> str:
        """Return the name of a column on one line, or its index if it has no name."""
        name = " ".join(self.header[index].split()) if self.header else ""
        return name or str(index)

    def format_column_names(self, indices: Sequence[int], max_count: int) -> str:
        """List the names of the first `max_count` of these columns for a message."""
        return format_list([self.get_column_name(index) for index in indices], max_count)

    def format_rows(self, row_numbers: np.ndarray) -> str:
        """Format line numbers (if `is_text`) or row indices for a message."""
        if self.is_text:
            return f"line {format_list(row_numbers)}"
        return f"row {format_list(row_numbers)}, counting from 0"

    def format_type_option(self, index: int, column_type: str) -> str:
        """Return the override or the Python argument that sets the type of a column.

        The key is the column's index if its name is absent, is duplicated, or is not valid in a Hydra override.
        """
        name = self.get_column_name(index)
        is_unique = [normalize_name(cell) for cell in self.header or []].count(normalize_name(name)) == 1
        if not self.from_file:
            types = {name if is_unique else index: column_type}
            return f"types={types}"
        key = name if is_unique and UNQUOTED_KEY_PATTERN.fullmatch(name) else str(index)
        return format_override("data.types", {key: column_type})

    def _find_column(self, name: str, option: str) -> int:
        """Resolve an entry of `option` as an exact name, or else a normalized name, or else an index."""
        header = self.header or []
        matches = [index for index, cell in enumerate(header) if cell == name]
        if not matches:
            matches = [index for index, cell in enumerate(header) if normalize_name(cell) == normalize_name(name)]
        if len(matches) > 1:
            raise IfsgenError(
                f"{self.name} has {len(matches)} columns named {name!r}; "
                f"select one by index instead ({format_list(matches)})."
            )
        if matches:
            return matches[0]
        if name.isdecimal() and int(name) < self.column_count:
            return int(name)

        if header:
            choices = "among " + self.format_column_names(range(self.column_count), MAX_LISTED_CHOICES)
        else:
            choices = f"by index, 0 to {self.column_count - 1}, because no header was found"
        raise IfsgenError(f"{self.name} has no column {name!r}; choose {option} {choices}.")


def normalize_name(name: str) -> str:
    """Remove differences in case and whitespace from a column name."""
    return " ".join(name.split()).casefold()
