"""Read the vertex coordinates of a PLY file.

A PLY file has a text header that declares *elements*, such as vertices and faces, and the *properties* of each. The
records of each element follow in that order, as text lines or in binary. A property is a scalar, or a list that is
preceded by its length.

The permissively licensed mesh libraries round text coordinates to float32, and reject binary files with mixed faces or
with lists on the vertices. Only the header is parsed here; NumPy reads the records.
"""

import struct
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from ifsgen.data.limits import validate_point_limits

AXIS_NAMES = ["x", "y", "z"]
# A file without "end_header" is not read to its end.
MAX_HEADER_BYTES = 2**20
# The byte order of each format, as NumPy and `struct` write it. Text has none.
BYTE_ORDERS = {"ascii": None, "binary_little_endian": "<", "binary_big_endian": ">"}
# The code of each scalar type, which NumPy and `struct` share.
TYPE_CODES = {
    "char": "b",
    "uchar": "B",
    "short": "h",
    "ushort": "H",
    "int": "i",
    "uint": "I",
    "float": "f",
    "double": "d",
    "int8": "b",
    "uint8": "B",
    "int16": "h",
    "uint16": "H",
    "int32": "i",
    "uint32": "I",
    "int64": "q",
    "uint64": "Q",
    "float16": "e",
    "float32": "f",
    "float64": "d",
}


class Property(NamedTuple):
    """A scalar of type `type_code`, or a list of them if `length_type_code` is set."""

    name: str
    type_code: str
    length_type_code: str | None = None


@dataclass
class Element:
    """The declaration of `record_count` consecutive records."""

    name: str
    record_count: int
    properties: list[Property] = field(default_factory=list)


class Header(NamedTuple):
    """The parsed header. `byte_order` is None for a text file."""

    byte_order: str | None
    elements: list[Element]


def read_ply_vertices(path: Path) -> np.ndarray:
    """Return the vertices of the PLY file at `path` in file order, as float64 of shape `(vertex_count, 3)`.

    Coordinates in a text file keep all their digits, whatever type the header declares.

    Raises:
        ValueError: If the file is malformed or truncated.
    """
    with path.open("rb") as file:
        byte_order, elements = _read_header(file)
        element_names = [element.name for element in elements]
        if "vertex" not in element_names:
            return np.empty((0, len(AXIS_NAMES)))
        *earlier_elements, vertex_element = elements[: element_names.index("vertex") + 1]
        if vertex_element.record_count == 0:
            return np.empty((0, len(AXIS_NAMES)))
        validate_point_limits(vertex_element.record_count, len(AXIS_NAMES), str(path))
        axis_indices = _find_axis_indices(vertex_element)

        if byte_order is None:
            skipped_line_count = sum(element.record_count for element in earlier_elements)
            vertices = _read_text_vertices(file, vertex_element, axis_indices, skipped_line_count)
        else:
            content = memoryview(file.read())
            for element in earlier_elements:
                _, content = _read_binary_records(content, element, byte_order)
            records, _ = _read_binary_records(content, vertex_element, byte_order)
            vertices = np.stack([records[f"f{index}"] for index in axis_indices], axis=1, dtype=np.float64)

    if len(vertices) != vertex_element.record_count:
        raise ValueError(f"it ends after {len(vertices):,} of its {vertex_element.record_count:,} vertices")
    return vertices


def _read_header(file: BinaryIO) -> Header:
    """Parse the header, and leave `file` at the first record."""
    format_name = None
    elements: list[Element] = []
    while line := file.readline(MAX_HEADER_BYTES - file.tell()):
        match line.decode("latin-1").split():
            case ["format", name, *_] if name in BYTE_ORDERS:
                format_name = name
            case ["element", name, count] if count.isdecimal():
                elements.append(Element(name, int(count)))
            case ["property", "list", length_type, item_type, name] if elements:
                elements[-1].properties.append(Property(name, _get_type_code(item_type), _get_type_code(length_type)))
            case ["property", scalar_type, name] if elements:
                elements[-1].properties.append(Property(name, _get_type_code(scalar_type)))
            case ["format" | "element" | "property", *_] as words:
                raise ValueError(f"its header has the invalid line {' '.join(words)!r}")
            case ["end_header"] if format_name is not None:
                return Header(BYTE_ORDERS[format_name], elements)
    raise ValueError("it has no header")


def _get_type_code(type_name: str) -> str:
    if type_name not in TYPE_CODES:
        raise ValueError(f"its header has the unknown type {type_name!r}")
    return TYPE_CODES[type_name]


def _get_scalar_properties(element: Element) -> list[Property]:
    return [declared for declared in element.properties if declared.length_type_code is None]


def _find_axis_indices(vertex_element: Element) -> list[int]:
    """Return the indices of x, y and z among the scalar properties."""
    names = [scalar.name for scalar in _get_scalar_properties(vertex_element)]
    for axis_name in AXIS_NAMES:
        if axis_name not in names:
            raise ValueError(f"its vertices have no {axis_name!r} property")
    return [names.index(axis_name) for axis_name in AXIS_NAMES]


def _read_text_vertices(
    file: BinaryIO, vertex_element: Element, axis_indices: list[int], skipped_line_count: int
) -> np.ndarray:
    """Read the coordinates from the non-empty lines that follow the first `skipped_line_count`."""
    properties = vertex_element.properties
    list_indices = [index for index, declared in enumerate(properties) if declared.length_type_code is not None]

    def select_coordinates(tokens: list[bytes]) -> list[float]:
        if len(tokens) < len(properties):
            raise ValueError(f"not all of its {vertex_element.record_count:,} vertices have {len(properties)} values")
        for removed_count, property_index in enumerate(list_indices):
            start = property_index - removed_count
            del tokens[start : start + 1 + int(tokens[start])]
        return [float(tokens[index]) for index in axis_indices]

    token_lists = filter(None, map(bytes.split, file))
    vertex_tokens = islice(token_lists, skipped_line_count, skipped_line_count + vertex_element.record_count)
    return np.fromiter(map(select_coordinates, vertex_tokens), (np.float64, len(axis_indices)))


def _read_binary_records(content: memoryview, element: Element, byte_order: str) -> tuple[np.ndarray, memoryview]:
    """Read the records of `element` from the start of `content`.

    Returns:
        A structured array of the scalar properties, with the fields `f0`, `f1`, …, and the rest of `content`. The
        array has fewer records than declared if `content` ends early.
    """
    scalars = _get_scalar_properties(element)
    dtype = np.dtype([(f"f{index}", byte_order + scalar.type_code) for index, scalar in enumerate(scalars)])
    if len(scalars) == len(element.properties):
        byte_count = element.record_count * dtype.itemsize
        scalar_bytes = content[:byte_count]
    else:
        scalar_bytes, byte_count = _remove_binary_lists(content, element, byte_order)

    if not scalars:
        return np.empty(0, dtype), content[byte_count:]
    return np.frombuffer(scalar_bytes, dtype, len(scalar_bytes) // dtype.itemsize), content[byte_count:]


def _remove_binary_lists(content: memoryview, element: Element, byte_order: str) -> tuple[memoryview, int]:
    """Return the bytes of the scalar properties of `element`, and the number of bytes that its records occupy."""
    item_sizes = [struct.calcsize(byte_order + declared.type_code) for declared in element.properties]
    scalar_bytes = bytearray()
    offset = 0
    for _ in range(element.record_count):
        for declared, item_size in zip(element.properties, item_sizes, strict=True):
            if declared.length_type_code is None:
                scalar_bytes += content[offset : offset + item_size]
                offset += item_size
                continue
            length_format = byte_order + declared.length_type_code
            items_offset = offset + struct.calcsize(length_format)
            if items_offset > len(content):
                return memoryview(scalar_bytes), len(content)
            (length,) = struct.unpack_from(length_format, content, offset)
            if length < 0:
                raise ValueError(f"its list {declared.name!r} has the length {length}")
            offset = items_offset + length * item_size
    return memoryview(scalar_bytes), offset
