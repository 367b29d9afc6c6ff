"""The local optimization of a system on the histogram loss, from coarse to fine grids.

Each grid's minimum lies in the basin of attraction of the next. After each grid, the distance between the attractor and
the data is measured, and the last system that is about as close as the best is kept. On self-similar data that is the
result of the finest grid; on other data it may be the initial system.

A *rare* map, such as a fern's stem, has so low a probability that the noise of the Fourier loss hides it. The global
search may therefore leave it anywhere, so this module also tries other positions for rare maps.
"""

from typing import NamedTuple

import numpy as np

from ifsgen.inverse.budget import TimeBudget
from ifsgen.inverse.constraints import DEFAULT_TARGET, ContractionConstraints
from ifsgen.inverse.packing import FloatArray, get_probabilities, pack_maps, unpack_maps
from ifsgen.inverse.points.descent import run_descent
from ifsgen.inverse.points.histogram_loss import GridPyramid, HistogramLoss
from ifsgen.inverse.points.proposals import add_rare_map
from ifsgen.inverse.validation import validate_maps, validate_points
from ifsgen.systems.affine import AffineMaps

NOMINAL_SECONDS = 1.0  # the fixed amount of work when there is no time limit
# The data is subsampled to POINTS_PER_SECOND points for each second of the budget, clipped to this range of seconds.
POINTS_PER_SECOND = 30_000
SUBSAMPLE_SECONDS_RANGE = (0.2, 3)

COLLAGE_POINT_COUNT = 60_000
INITIAL_DAMPING = 1e-3  # low, because the system starts near its optimum
MAX_STEPS_PER_GRID = 10
# In descent steps, the time that a grid takes for its first evaluation of the loss and for the attractor's distance.
OVERHEAD_STEPS_PER_GRID = 2
# Attractor distances that differ by less than this factor are equal within sampling noise.
DISTANCE_TOLERANCE_RATIO = 1.02

RARE_PROBABILITY_RATIO = 0.15  # a map is rare below this fraction of the mean probability
MAX_RELOCATION_COUNT = 8
RELOCATION_OVERHEAD_SECONDS = 0.01
RELOCATION_TIME_RATIO = 1.1  # a relocation starts only if this multiple of the first descent's duration remains


class ScoredSystem(NamedTuple):
    """A packed system, and the lowest attractor distance among it and the systems that it replaced.

    Its own distance is less than `DISTANCE_TOLERANCE_RATIO` times that.
    """

    system: FloatArray
    distance: float


def refine_maps(
    points: FloatArray, maps: AffineMaps, *, seed: int, seconds: float | None, target: float = DEFAULT_TARGET
) -> AffineMaps:
    """Move `maps` to the nearest minimum of the collage error, unless that moves their attractor away from `points`.

    Args:
        points: Shape `(point_count, dim)`, with `dim` from 1 to 3. They must be centered, with a variance of 1 on
            average over the axes.
        maps: The initial system, which need not satisfy `target`.
        seed: The seed of all random draws.
        seconds: The wall-clock limit. If None, the amount of work is fixed, and the result depends only on `seed`.
        target: The upper limit on the W₂ contraction constant of the result.

    Raises:
        IfsgenError: If `points` or `maps` are malformed or differ in dimension, or another argument is out of range.
    """
    budget = TimeBudget(seconds, NOMINAL_SECONDS)
    rng = np.random.default_rng(seed)
    points = validate_points(points)
    system = pack_maps(validate_maps(maps, points.shape[1]))

    max_point_count = int(POINTS_PER_SECOND * np.clip(budget.total_seconds, *SUBSAMPLE_SECONDS_RANGE))
    points = rng.choice(points, min(max_point_count, len(points)), replace=False)  # also shuffles them
    return unpack_maps(refine_system(points, system, rng, budget, ContractionConstraints(target)))


def refine_system(
    points: FloatArray,
    system: FloatArray,
    rng: np.random.Generator,
    budget: TimeBudget,
    constraints: ContractionConstraints,
) -> FloatArray:
    """Run `refine_maps` on a packed system and shuffled points, with the caller's generator, budget and constraints."""
    pyramid = GridPyramid(points, rng, budget)
    best = _descend_on_pyramid(constraints.project_one(system), points, pyramid, budget, constraints)
    descent_seconds = budget.total_seconds - budget.remaining_seconds

    # Move one rare map at a time to a region that the attractor misses.
    for _ in range(MAX_RELOCATION_COUNT):
        rare_indices = _find_rare_maps(best.system)
        if len(rare_indices) == 0 or budget.remaining_seconds < RELOCATION_TIME_RATIO * descent_seconds:
            break
        budget.charge(RELOCATION_OVERHEAD_SECONDS)
        other_maps = np.delete(best.system, rng.choice(rare_indices), 0)
        relocated = constraints.project_one(add_rare_map(other_maps, points, rng))
        trial = _descend_on_pyramid(relocated, points, pyramid, budget, constraints)
        if DISTANCE_TOLERANCE_RATIO * trial.distance < best.distance:
            best = trial
    return _replace_useless_rare_maps(best, pyramid, budget, constraints)


def _descend_on_pyramid(
    system: FloatArray,
    points: FloatArray,
    pyramid: GridPyramid,
    budget: TimeBudget,
    constraints: ContractionConstraints,
) -> ScoredSystem:
    """Descend on each grid in turn, and return the last system whose attractor is about as close as the best."""
    best = ScoredSystem(system, pyramid.compute_attractor_distance(system))
    for level, grid in enumerate(pyramid.grids):
        loss = HistogramLoss(grid, points, get_probabilities(system), COLLAGE_POINT_COUNT)
        step_seconds = loss.estimate_seconds(system[None])
        if budget.remaining_seconds < (OVERHEAD_STEPS_PER_GRID + 1) * step_seconds:
            break

        # Divide the time equally among the remaining grids, because the precision comes from the finest.
        grid_seconds = budget.remaining_seconds / (len(pyramid.grids) - level)
        step_count = int(np.clip(grid_seconds / step_seconds - OVERHEAD_STEPS_PER_GRID, 1, MAX_STEPS_PER_GRID))
        system = run_descent(loss, system[None], step_count, budget, constraints, INITIAL_DAMPING).systems[0]
        best = _accept_unless_worse(best, system, pyramid)
    return best


def _replace_useless_rare_maps(
    best: ScoredSystem, pyramid: GridPyramid, budget: TimeBudget, constraints: ContractionConstraints
) -> FloatArray:
    """Replace each rare map that does not improve the fit by a duplicate of the most probable map.

    Such a map would only produce outliers. Duplicating another map removes them and keeps the number of maps.
    """
    for rare_index in _find_rare_maps(best.system):
        if budget.remaining_seconds <= 0:
            break
        rare_probability = get_probabilities(best.system)[rare_index]
        common_index = get_probabilities(best.system).argmax()
        trial = best.system.copy()
        trial[rare_index] = trial[common_index]

        # The duplicate keeps the rare map's probability, which it takes from the original. The chaos game then makes
        # nearly the same choices as before, so the two distances have nearly the same noise.
        probabilities = get_probabilities(trial)
        probabilities /= 1 - rare_probability
        probabilities[rare_index] = rare_probability
        probabilities[common_index] -= rare_probability
        best = _accept_unless_worse(best, constraints.project_one(trial), pyramid)
    return best.system


def _accept_unless_worse(best: ScoredSystem, trial_system: FloatArray, pyramid: GridPyramid) -> ScoredSystem:
    """Return `trial_system` with its score, or `best` if the trial's distance is worse beyond the tolerance."""
    distance = pyramid.compute_attractor_distance(trial_system)
    if distance < DISTANCE_TOLERANCE_RATIO * best.distance:
        return ScoredSystem(trial_system, min(best.distance, distance))
    return best


def _find_rare_maps(system: FloatArray) -> np.ndarray:
    return np.flatnonzero(get_probabilities(system) < RARE_PROBABILITY_RATIO / len(system))
