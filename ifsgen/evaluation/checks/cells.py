"""Measure which cells of a system the samples reach.

A cell of level `k` is the image of the nice set under a word of `k` maps. A system of `J` maps has `Jᵏ` of them.
"""

from typing import NamedTuple

import numpy as np

from ifsgen.constructor.build import Plan
from ifsgen.constructor.distances import Attractor, build_kd_tree
from ifsgen.constructor.membership import iter_address_digits

# A cell whose expected number of samples is this large stays empty with a probability of e⁻²⁰.
MIN_LIKELY_CELL_SAMPLES = 20


class CellCoverage(NamedTuple):
    """How well samples cover the cells.

    Attributes:
        covered_fractions: For each level, the fraction of its cells that contain an accepted sample.
        empty_count: The number of cells that true samples would almost surely reach, but these samples do not.
    """

    covered_fractions: dict[int, float]
    empty_count: int


def measure_coverage_by_address(plan: Plan, points: np.ndarray, is_accepted: np.ndarray) -> CellCoverage:
    """Measure the coverage of disjoint cells, by finding the address of each accepted point.

    Args:
        plan: The system and its nice set.
        points: The samples, of shape `(count, dim)`.
        is_accepted: Whether each of `φ_1, …, φ_k` accepts each sample, of shape `(count, k)`.
    """
    system = plan.system
    point_count, k = is_accepted.shape
    # A rejected point has no address, and applying inverse maps to a distant one would overflow.
    points = np.where(is_accepted[:, :1], points, plan.nice.parts[0].vertices[0])

    cell_indices = np.zeros(point_count, int)
    expected_counts = np.full(point_count, float(point_count))  # in the cell of each point
    likely_cell_counts = np.array([float(point_count)])  # the expected count of every likely cell of the level
    covered_fractions = {}
    empty_count = 0
    for level, digits in enumerate(iter_address_digits(system, plan.nice.parts, points, k), start=1):
        # Renumbering the occupied cells at each level keeps their indices from overflowing.
        cell_indices = np.unique(cell_indices * system.map_count + digits, return_inverse=True)[1]
        expected_counts = expected_counts * system.probabilities[digits]
        likely_cell_counts = np.outer(likely_cell_counts, system.probabilities).ravel()
        likely_cell_counts = likely_cell_counts[likely_cell_counts >= MIN_LIKELY_CELL_SAMPLES]

        is_in_cell = is_accepted[:, level - 1]
        covered_fractions[level] = len(np.unique(cell_indices[is_in_cell])) / system.map_count**level

        # Every likely cell within an empty cell is empty too, so take the worst level instead of the sum.
        occupied_likely_cells = np.unique(cell_indices[is_in_cell & (expected_counts >= MIN_LIKELY_CELL_SAMPLES)])
        empty_count = max(empty_count, len(likely_cell_counts) - len(occupied_likely_cells))
    return CellCoverage(covered_fractions, empty_count)


def measure_coverage_by_distance(attractor: Attractor, points: np.ndarray, k: int, tolerance: float) -> CellCoverage:
    """Measure the coverage of overlapping cells of levels 1 to `k`, in which points have no unique address.

    A cell counts as covered if one of the `points` is within `tolerance` of its image of the attractor's reference
    point. No cell counts as empty.
    """
    tree = build_kd_tree(points)
    cell_points = attractor.reference_point[None]
    covered_fractions = {}
    for level in range(1, k + 1):
        cell_points = attractor.system.hutchinson(cell_points)
        distances, _ = tree.query(cell_points, distance_upper_bound=tolerance)
        covered_fractions[level] = float(np.isfinite(distances).mean())
    return CellCoverage(covered_fractions, 0)
