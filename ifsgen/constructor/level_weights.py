"""The weights of one level of φ_k, which computes `(x, w) → (T x, max(w, 1 − φ₁(x)))` with affine layers and ReLUs.

`1 − φ` is called the *violation*, and `w` is its running maximum. After k levels, `φ_k = 1 − w`.

The coordinates are normalized so that C₀ has diameter 1 and lies in the positive orthant. Then x and every violation
are non-negative on C₀, and pass through a ReLU unchanged. Outside C₀ a ReLU can only increase the violation, so such
points are still rejected, and the network is valid on the whole space.

The code manipulates *affine forms*: a vector that is an affine function of the previous layer's units is represented
by a matrix with one row for each entry, which holds the weights on those units and then a bias.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ifsgen.constructor.affine import AffineSystem
from ifsgen.constructor.nice_sets import compute_cells
from ifsgen.constructor.polytope import Polytope, compute_diameter, stack_vertices

ORTHANT_MARGIN = 1 / 8  # between the normalized C₀ and the coordinate planes; it exceeds the widest gate
_MAX = 1
_MIN = -1


@dataclass(frozen=True)
class Weights:
    """The matrices of φ_k. Each has the shape `(output_count, input_count + 1)`, with the bias in the last column."""

    entry: np.ndarray  # maps a point to the state
    layers: list[np.ndarray]  # map the state to that of the next level, with a ReLU after each
    head: np.ndarray  # maps the state to φ


def _add_bias(form: np.ndarray, bias: float | np.ndarray) -> np.ndarray:
    return np.c_[form[:, :-1], form[:, -1] + bias]


def _append_layer(
    layers: list[np.ndarray], groups: list[np.ndarray], reduction: int, *carried: np.ndarray
) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """Append a layer that halves each group by pairwise reduction, and applies a ReLU to the `carried` forms.

    For `a ≥ 0`, `max(a, b) = relu(a) + relu(b − a)` and `min(a, b) = relu(a) − relu(a − b)`.

    Args:
        layers: The list that receives the matrix of the new layer.
        groups: Affine forms. Consecutive entries of each are paired, and an odd last entry is kept.
        reduction: `_MAX` or `_MIN`.
        carried: Further affine forms.

    Returns:
        The reduced groups and the carried forms, both in terms of the new layer's units.
    """
    inputs = []
    for group in groups:
        inputs.append(group[::2])
        inputs.append(reduction * (group[1::2] - group[:-1:2]))
    inputs.extend(carried)
    layers.append(np.concatenate(inputs))

    width = len(layers[-1])
    outputs = np.split(np.eye(width, width + 1), np.cumsum([len(form) for form in inputs])[:-1])
    reduced_groups = outputs[0 : 2 * len(groups) : 2]
    differences = outputs[1 : 2 * len(groups) : 2]
    for group, difference in zip(reduced_groups, differences, strict=True):
        group[: len(difference)] += reduction * difference
    return reduced_groups, outputs[2 * len(groups) :]


def _sum_branches(branches: np.ndarray, dimension: int) -> np.ndarray:
    """Sum an affine form of shape `(branch_count · dimension, columns)` over the branches."""
    return branches.reshape(-1, dimension, branches.shape[1]).sum(0)


def _build_level(system: AffineSystem, parts: Sequence[Polytope], delta: float) -> tuple[list[np.ndarray], np.ndarray]:
    """Build the layers of one level in normalized coordinates. The first layer's inputs are `(x, w)`.

    Returns:
        The matrices of the layers, and the affine form of the next `(x, w)` in terms of the last layer's units.
    """
    dimension = system.dimension
    layers: list[np.ndarray] = []
    point, running_max = np.split(np.eye(dimension + 1, dimension + 2), [dimension])

    # The violation 1 − φ_j of each map: a maximum over the faces of each polytope, then a minimum over the polytopes.
    groups = [_add_bias(-cell.normals @ point, 1 - cell.offsets) for cell in compute_cells(system, parts)]
    while max(map(len, groups)) > 1:
        groups, (point, running_max) = _append_layer(layers, groups, _MAX, point, running_max)
    groups = np.split(np.concatenate(groups), system.map_count)
    while max(map(len, groups)) > 1:
        groups, (point, running_max) = _append_layer(layers, groups, _MIN, point, running_max)
    violations = np.concatenate(groups)

    # T x = Σ_j relu(f_j⁻¹ x − gain · gate_j), with gate_j = relu(−φ_j − δ/4). An open gate is exactly 0, so the gain,
    # which is of order 1/δ, adds no rounding error. From −φ_j = 3δ/4 on, the gate cancels every coordinate.
    inverse_linear = np.linalg.inv(system.linear)
    inverse_offset = -(inverse_linear @ system.offset[..., None])[..., 0]
    coordinate_bound = (stack_vertices(parts) @ inverse_linear.swapaxes(1, 2) + inverse_offset[:, None]).max() + 1
    gain = 2 * coordinate_bound / delta

    # T takes two layers. The same layers compute the minimum over the maps, 1 − φ₁, and update the running maximum.
    gates = _add_bias(violations, -1 - delta / 4)
    (violations,), (point, gates, running_max) = _append_layer(layers, [violations], _MIN, point, gates, running_max)
    branches = (inverse_linear @ point - gain * gates[:, None]).reshape(-1, point.shape[1])
    branches = _add_bias(branches, inverse_offset.ravel())
    while len(violations) > 1:
        (violations,), (branches, running_max) = _append_layer(layers, [violations], _MIN, branches, running_max)
        branches = _sum_branches(branches, dimension)
    (running_max,), (branches,) = _append_layer(layers, [np.r_[running_max, violations]], _MAX, branches)
    return layers, np.r_[_sum_branches(branches, dimension), running_max]


def compute_level_weights(system: AffineSystem, parts: Sequence[Polytope], delta: float) -> Weights:
    """Compute the weights of φ_k, which do not depend on k.

    Args:
        system: Invertible maps.
        parts: The polytopes of C₀.
        delta: The gate width δ. The gate of map `j` is open where `φ_j ≥ −δ/4`, and closed where `φ_j ≤ −3δ/4`.
    """
    diameter = compute_diameter(parts)
    scaling = np.eye(system.dimension) / diameter
    shift = ORTHANT_MARGIN - stack_vertices(parts).min(0) / diameter
    normalized_parts = [part.transform(scaling, shift) for part in parts]
    normalized_system = AffineSystem(system.linear, system.offset / diameter + shift - system.linear @ shift)
    layers, readout = _build_level(normalized_system, normalized_parts, delta)

    # The state is the last layer's units. The first layer reads (x, w) from them, and the entry writes x to them.
    layers[0] = _add_bias(layers[0][:, :-1] @ readout, layers[0][:, -1])
    point = readout[:-1]
    running_max = readout[-1:]
    entry = np.zeros((len(layers[-1]), system.dimension + 1))
    entry[point.argmax(1)] = np.c_[scaling, shift]
    return Weights(entry, layers, head=_add_bias(-running_max, 1))
