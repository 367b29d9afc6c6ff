"""Fractint's `.ifs` format: entries of the form `name { rows }`, or bare rows as in the earliest files.

A row describes one map: its matrix in row-major order, its offset and its probability. An entry with one map
on each line may omit all probabilities. `;` starts a comment.
"""

import re
import textwrap
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from ifsgen.errors import IfsgenError
from ifsgen.systems.affine import AffineMaps

MAX_LINE_LENGTH = 190  # Fractint reads 200 bytes per line; the rest is for a header's " (3D) {" and the line ending
MAX_LISTED_ENTRIES = 40  # keeps an error message short
_DOS_END_OF_FILE = "\x1a"  # Ctrl-Z, which DOS editors append
_NUMBER_PATTERN = re.compile(r"[+-]?(\d+(\.\d*)?|\.\d+)(e[+-]?\d+)?", re.IGNORECASE | re.ASCII)
_HEADER_PATTERN = re.compile(r"[^()]*(\(\s*(?P<dimension>[23])d\s*\))?", re.IGNORECASE)


class _Line(NamedTuple):
    number: int  # starting at 1
    tokens: list[str]


@dataclass
class _Entry:
    """One system of a file, tokenized but not yet parsed."""

    header: str | None  # the text before the opening brace; None for bare rows
    line_number: int
    lines: list[_Line] = field(default_factory=list)
    is_closed: bool = False

    @property
    def name(self) -> str:
        return (self.header or "").partition("(")[0].strip()


def _count_row_values(dimension: int) -> int:
    return dimension * dimension + dimension + 1


def _tokenize(text: str) -> list[str]:
    """Split at whitespace and commas. Decimal commas, as in "0,5 0,25", are kept so that parsing rejects them."""
    has_decimal_commas = "." not in text and re.search(r"\d,\d", text) and re.search(r"\d\s+[-+\d]", text)
    if has_decimal_commas:
        return text.split()
    return text.replace(",", " ").split()


def _split_entries(text: str) -> list[_Entry]:
    """Split a file into entries without parsing numbers, so that a malformed entry does not affect the others."""
    entries: list[_Entry] = []
    bare_entry = _Entry(header=None, line_number=1, is_closed=True)
    previous_tokens: list[str] = []
    for line_number, line in enumerate(text.partition(_DOS_END_OF_FILE)[0].split("\n"), 1):
        uncommented_line = line.partition(";")[0]
        for segment in re.split(r"(?<=[{}])", uncommented_line):  # a segment ends after each brace
            tokens = _tokenize(segment.rstrip("{}"))
            is_inside_entry = bool(entries) and not entries[-1].is_closed
            if segment.endswith("{"):
                # The name may be on the line above the brace.
                entries.append(_Entry(" ".join(tokens or previous_tokens), line_number))
                previous_tokens = []
            elif tokens:
                current_entry = entries[-1] if is_inside_entry else bare_entry
                current_entry.lines.append(_Line(line_number, tokens))
                previous_tokens = tokens

            if segment.endswith("}"):
                if not is_inside_entry:
                    raise IfsgenError(f"line {line_number} has an unmatched }}; open the entry with NAME {{")
                entries[-1].is_closed = True
                previous_tokens = []

    if not entries:
        return [bare_entry]
    for line_number, tokens in bare_entry.lines:
        if len(tokens) > 1 and all(map(_NUMBER_PATTERN.fullmatch, tokens)):
            raise IfsgenError(f"line {line_number} has numbers outside any entry; move them inside the braces")
    return entries


def _select_entry(entries: list[_Entry], entry_name: str | None) -> _Entry:
    """Return the entry called `entry_name`, ignoring case, or the only entry if that is None."""
    matches = [entry for entry in entries if entry_name is None or entry.name.lower() == entry_name.lower()]
    if len(matches) == 1:
        return matches[0]
    if matches and entry_name is not None:
        raise IfsgenError(
            f"lines {matches[0].line_number} and {matches[1].line_number} both start an entry {entry_name!r}; "
            "rename one"
        )

    names = [entry.name for entry in entries[:MAX_LISTED_ENTRIES] if entry.name]
    if len(entries) > MAX_LISTED_ENTRIES:
        names.append("…")
    if not names:
        raise IfsgenError("the entries have no names; keep one entry, and give the path without :ENTRY")
    cause = f"contains {len(entries)} systems" if entry_name is None else f"has no entry {entry_name!r}"
    raise IfsgenError(f"the file {cause}; write FILE.ifs:ENTRY with one of {', '.join(names)}")


def _get_dimension(entry: _Entry) -> int:
    """Return the dimension that the header declares, or for bare rows the one that their length implies."""
    if entry.header is None:
        return 3 if all(len(line.tokens) == _count_row_values(3) for line in entry.lines) else 2
    header_match = _HEADER_PATTERN.fullmatch(entry.header)
    if header_match is None:
        raise IfsgenError(
            f"line {entry.line_number} has the header {entry.header[:40]!r}; write NAME {{ or NAME (3D) {{"
        )
    return int(header_match["dimension"] or 2)


def _parse_numbers(line: _Line) -> list[float]:
    for token in line.tokens:
        if not _NUMBER_PATTERN.fullmatch(token) or not np.isfinite(float(token)):
            raise IfsgenError(
                f"line {line.number} has {token[:20]!r}, which is not a number; "
                "write numbers like 0.5, and start a comment with ;"
            )
    return [float(token) for token in line.tokens]


def _create_row_length_error(line_number: int, value_count: int, dimension: int) -> IfsgenError:
    row_length = _count_row_values(dimension)
    cause = f"the map on line {line_number} has {value_count} numbers"
    if value_count == row_length - 1:
        return IfsgenError(
            f"{cause}, so it lacks a probability or another number; give all {row_length} for every map, "
            "or omit every probability and put each map on one line"
        )
    hint = " (a 3-D entry needs the header NAME (3D) {)" if dimension == 2 else ""
    return IfsgenError(
        f"{cause}; give {row_length} for a {dimension}-D map, or {row_length - 1} on one line without a probability, "
        f"with decimal points{hint}"
    )


def _reject_ambiguous_rows(entry: _Entry, dimension: int) -> None:
    """Raise `IfsgenError` if neither the line breaks nor the number of values show whether there are probabilities."""
    row_length = _count_row_values(dimension)
    value_count = sum(len(line.tokens) for line in entry.lines)
    has_informative_line_breaks = 1 < len(entry.lines) < value_count
    if not has_informative_line_breaks and value_count % (row_length * (row_length - 1)) == 0:
        raise IfsgenError(
            f"the {value_count} numbers from line {entry.lines[0].number} on may be {value_count // row_length} maps "
            f"with probabilities or {value_count // (row_length - 1)} maps without; put each map on its own line"
        )


def _parse_rows(entry: _Entry, dimension: int) -> np.ndarray:
    """Return one row for each map. A row may span several lines, and a line may contain several complete rows."""
    row_length = _count_row_values(dimension)
    values: list[float] = []
    row_start_line = entry.line_number
    for line in entry.lines:
        line_values = _parse_numbers(line)
        pending_count = len(values) % row_length  # the values of a row that started on an earlier line
        if not pending_count:
            row_start_line = line.number

        # Any other row that ends in the middle of a line has too few or too many numbers.
        has_only_complete_rows = pending_count == 0 and len(line_values) % row_length == 0
        if pending_count + len(line_values) > row_length and not has_only_complete_rows:
            raise _create_row_length_error(row_start_line, pending_count or len(line_values), dimension)

        values += line_values
        if len(values) % row_length == 0:
            min_probability = min(line_values[::-row_length])  # each row ends with its probability
            if min_probability < 0:
                raise IfsgenError(
                    f"line {line.number} has the negative probability {min_probability:g}; make it 0 or more"
                )

    if len(values) % row_length:
        raise _create_row_length_error(row_start_line, len(values) % row_length, dimension)
    return np.reshape(values, (-1, row_length))


def parse_ifs(text: str, entry_name: str | None, default_name: str) -> dict[str, Any]:
    """Parse one entry into the keyword arguments of `AffineSystem`.

    Args:
        text: The content of the file.
        entry_name: The entry to parse. If it is None, the file must contain exactly one.
        default_name: The name of the system if the entry has none.
    """
    entry = _select_entry(_split_entries(text), entry_name)
    if not entry.is_closed:
        raise IfsgenError(f"the entry that starts on line {entry.line_number} is never closed; end it with }}")
    if not entry.lines:
        raise IfsgenError(
            f"the entry that starts on line {entry.line_number} has no maps; give a row 'a b c d e f p' for each"
        )

    dimension = _get_dimension(entry)
    coefficient_count = _count_row_values(dimension) - 1
    if all(len(line.tokens) == coefficient_count for line in entry.lines):
        rows = np.array([_parse_numbers(line) for line in entry.lines])
        probabilities = None  # `AffineSystem` then weights the maps by volume.
    else:
        rows = _parse_rows(entry, dimension)
        _reject_ambiguous_rows(entry, dimension)
        probabilities = rows[:, -1]
    return {
        "linear": rows[:, : dimension**2].reshape(-1, dimension, dimension),
        "offset": rows[:, dimension**2 : coefficient_count],
        "probabilities": probabilities,
        "name": entry.name or default_name,
    }


def format_ifs(maps: AffineMaps, name: str) -> str:
    """Format one entry at full float64 precision. Rows are wrapped, and `name` is truncated, at `MAX_LINE_LENGTH`."""
    map_count, dimension = maps.offset.shape
    if dimension not in (2, 3):
        raise IfsgenError(f"an .ifs file holds 2-D or 3-D maps, but these are {dimension}-D; save as .yaml")

    name_bytes = re.sub(r"[^\w.-]+", "_", name).encode()[:MAX_LINE_LENGTH]
    header = name_bytes.decode(errors="ignore") or "system"
    if dimension == 3:
        header += " (3D)"

    rows = np.column_stack([maps.linear.reshape(map_count, -1), maps.offset, maps.probabilities])
    wrapper = textwrap.TextWrapper(
        MAX_LINE_LENGTH, initial_indent="  ", subsequent_indent="    ", break_on_hyphens=False
    )
    body = "".join(wrapper.fill(" ".join(map(repr, row))) + "\n" for row in rows.tolist())
    return f"{header} {{\n{body}}}\n"
