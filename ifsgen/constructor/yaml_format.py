"""The YAML format of a system, which allows any dimension, fractions such as 1/3, and a nice set.

The parser reads YAML nodes instead of loaded values. Nodes know their line numbers and construct no objects.
"""

import re
from typing import Any

import numpy as np
import yaml
from numpy.typing import ArrayLike

from ifsgen.constructor.validation import MAX_DIMENSION, MAX_MAP_COUNT
from ifsgen.errors import IfsgenError
from ifsgen.systems.affine import AffineMaps

MAX_NUMBER_COUNT = 400_000  # counted after alias expansion, through which a small file can describe huge arrays


def _create_node_error(node: yaml.Node, message: str) -> IfsgenError:
    return IfsgenError(f"line {node.start_mark.line + 1} {message}")


def _get_scalar_text(node: yaml.Node) -> str:
    """Return the text of a scalar, or a placeholder for a collection that is neither a valid key nor a number."""
    return node.value if isinstance(node, yaml.ScalarNode) else "[…]"


def _parse_mapping(node: yaml.Node, required_keys: list[str], optional_keys: list[str]) -> dict[str, yaml.Node]:
    """Return the value nodes of a mapping by their lowercase keys."""
    allowed_keys = required_keys + optional_keys
    if not isinstance(node, yaml.MappingNode):
        raise _create_node_error(node, f"is not a mapping; give the keys {', '.join(allowed_keys)}")

    value_nodes: dict[str, yaml.Node] = {}
    for key_node, value_node in node.value:
        key = _get_scalar_text(key_node).lower()
        if key not in allowed_keys or key in value_nodes:
            raise _create_node_error(
                key_node,
                f"has an unknown or repeated key {key[:30]!r}; use each of {', '.join(allowed_keys)} at most once",
            )
        value_nodes[key] = value_node

    for key in required_keys:
        if key not in value_nodes:
            raise _create_node_error(node, f"lacks the key {key!r}; add it")
    return value_nodes


def _parse_sequence(node: yaml.Node, item_name: str, max_length: int) -> list[yaml.Node]:
    if not isinstance(node, yaml.SequenceNode) or not 1 <= len(node.value) <= max_length:
        raise _create_node_error(node, f"has no valid list of {item_name}; give a list of 1 to {max_length:,} items")
    return node.value


class _NumberParser:
    """Parses the numbers of one document, and enforces `MAX_NUMBER_COUNT` on their total."""

    def __init__(self) -> None:
        self.number_count = 0

    def parse_number(self, node: yaml.Node) -> float:
        """Parse a finite decimal number or a fraction."""
        self.number_count += 1
        if self.number_count > MAX_NUMBER_COUNT:
            raise IfsgenError(f"the file contains more than {MAX_NUMBER_COUNT:,} numbers; use fewer maps or dimensions")

        text = _get_scalar_text(node)
        numerator, slash, denominator = text.partition("/")
        try:
            value = float(numerator) / float(denominator if slash else 1)
        except (ValueError, ZeroDivisionError):
            value = np.nan
        if not np.isfinite(value):
            raise _create_node_error(node, f"has {text[:20]!r} instead of a number; write it like 0.5, 1e-3 or 1/3")
        return value

    def parse_vector(self, node: yaml.Node, dimension: int | None) -> list[float]:
        """Parse a list of `dimension` numbers, or of any length if that is None. A scalar is a list of one."""
        is_scalar = isinstance(node, yaml.ScalarNode)
        item_nodes = [node] if is_scalar else _parse_sequence(node, "coordinates", MAX_DIMENSION)
        if dimension is not None and len(item_nodes) != dimension:
            raise _create_node_error(
                node, f"has {len(item_nodes)} coordinates; give {dimension}, as in the first offset"
            )
        return [self.parse_number(item_node) for item_node in item_nodes]

    def parse_matrix(self, node: yaml.Node, dimension: int) -> ArrayLike:
        """Parse a list of rows. A scalar is a multiple of the identity."""
        if isinstance(node, yaml.ScalarNode):
            self.number_count += dimension * dimension
            return self.parse_number(node) * np.eye(dimension)

        row_nodes = _parse_sequence(node, "rows", MAX_DIMENSION)
        if len(row_nodes) != dimension:
            raise _create_node_error(
                node, f"has {len(row_nodes)} rows; give {dimension} rows of {dimension} numbers, or one scale factor"
            )
        return [self.parse_vector(row_node, dimension) for row_node in row_nodes]

    def parse_probability(self, node: yaml.Node) -> float:
        probability = self.parse_number(node)
        if probability < 0:
            raise _create_node_error(node, f"has the negative probability {probability:g}; make it 0 or more")
        return probability

    def parse_polytope(self, node: yaml.Node, dimension: int) -> list[list[float]]:
        """Parse a list of vertices."""
        return [self.parse_vector(vertex, dimension) for vertex in _parse_sequence(node, "vertices", MAX_MAP_COUNT)]


def _compose_document(text: str) -> yaml.Node:
    """Return the root node of the YAML document `text`."""
    try:
        root = yaml.compose(text, Loader=yaml.SafeLoader)
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        problem = getattr(error, "problem", None) or re.sub(r"\s+", " ", str(error))
        location = f"line {mark.line + 1}" if mark else "the file"
        raise IfsgenError(
            f"{location} is not valid YAML ({problem}); check the brackets, and indent with spaces"
        ) from error
    except RecursionError as error:
        raise IfsgenError("the lists are nested too deeply; write a matrix as a list of rows") from error
    if root is None:
        raise IfsgenError("the file is empty; list the maps under 'maps:'")
    return root


def parse_yaml(text: str, default_name: str) -> dict[str, Any]:
    """Parse a document into the keyword arguments of `AffineSystem`. `default_name` applies if it has no `name`."""
    document = _parse_mapping(_compose_document(text), ["maps"], ["name", "nice_set"])
    map_nodes = _parse_sequence(document["maps"], "maps", MAX_MAP_COUNT)
    map_fields = [_parse_mapping(node, ["linear", "offset"], ["probability"]) for node in map_nodes]
    parser = _NumberParser()
    dimension = len(parser.parse_vector(map_fields[0]["offset"], None))

    has_probabilities = "probability" in map_fields[0]
    probabilities = []
    for node, fields in zip(map_nodes, map_fields, strict=True):
        if ("probability" in fields) != has_probabilities:
            raise _create_node_error(node, "differs from the first map; give every map a probability, or none")
        if has_probabilities:
            probabilities.append(parser.parse_probability(fields["probability"]))

    name = default_name
    if "name" in document:
        if not isinstance(document["name"], yaml.ScalarNode):
            raise _create_node_error(document["name"], "has a name that is not a string; give a string")
        name = document["name"].value

    nice_set = None
    if "nice_set" in document:
        polytope_nodes = _parse_sequence(document["nice_set"], "polytopes", MAX_MAP_COUNT)
        nice_set = [parser.parse_polytope(node, dimension) for node in polytope_nodes]

    return {
        "linear": [parser.parse_matrix(fields["linear"], dimension) for fields in map_fields],
        "offset": [parser.parse_vector(fields["offset"], dimension) for fields in map_fields],
        "probabilities": probabilities if has_probabilities else None,
        "name": name,
        "nice_set": nice_set,
    }


def format_yaml(maps: AffineMaps, name: str, nice_set: list[np.ndarray] | None) -> str:
    """Format a system as a YAML document at full float64 precision."""
    # `parse_yaml` counts the first offset twice, since it reads the dimension from it.
    number_count = sum(array.size for array in maps) + maps.offset.shape[1]
    if number_count > MAX_NUMBER_COUNT:
        raise IfsgenError(f"{name} has over {MAX_NUMBER_COUNT:,} numbers, too many for YAML; save its arrays instead")

    map_fields = [
        {"linear": linear.tolist(), "offset": offset.tolist(), "probability": float(probability)}
        for linear, offset, probability in zip(*maps, strict=True)
    ]
    document: dict[str, Any] = {"name": name, "maps": map_fields}
    if nice_set is not None:
        document["nice_set"] = [vertices.tolist() for vertices in nice_set]
    return yaml.safe_dump(document, sort_keys=False, default_flow_style=None, allow_unicode=True)
