"""The entry point for a binary image: the image search, with the point search as a fallback."""

import numpy as np

from ifsgen.inverse.budget import TimeBudget
from ifsgen.inverse.constraints import DEFAULT_TARGET, ContractionConstraints
from ifsgen.inverse.images.cover import MAX_COLLAGE_ERROR
from ifsgen.inverse.images.hypothesis_selection import search_best_hypothesis
from ifsgen.inverse.packing import expand_to_map_count
from ifsgen.inverse.points.model_selection import search_maps
from ifsgen.inverse.validation import MAX_MAP_COUNT, validate_map_count
from ifsgen.masks import compute_foreground_centers
from ifsgen.systems.affine import AffineMaps

NOMINAL_SECONDS = 40.0  # the fixed amount of work when there is no time limit
FALLBACK_MAP_COUNT = 16  # for an image that is not self-similar, which has no true number of maps
FALLBACK_BUDGET_FRACTION = 0.6  # the remainder is for the final fit to the pixels
# Added to the errors when two systems are compared, so that the number of maps decides between two good fits.
ERROR_OFFSET = MAX_COLLAGE_ERROR / 3


def fit_maps_to_image(
    mask: np.ndarray, map_count: int | None = None, *, seed: int, seconds: float | None
) -> AffineMaps:
    """Find affine maps whose attractor is the foreground of a binary image.

    Args:
        mask: A boolean array of shape `(height, width)`, top row first.
        map_count: The number of maps to return. If None, return the fewest that fit.
        seed: The seed of all random draws.
        seconds: The wall-clock limit. If None, the amount of work is fixed, and the result depends only on `seed`.

    Returns:
        The maps in image coordinates (pixels, x to the right, y up from the bottom edge), by decreasing probability.
        The probabilities spread samples evenly over the foreground. No contraction target is enforced; see
        `ContractionConstraints.enforce_on_maps`.
    """
    budget = TimeBudget(seconds, NOMINAL_SECONDS)
    rng = np.random.default_rng(seed)
    validate_map_count(map_count)

    foreground = mask[::-1].T  # indexed [x, y] with y up, as everywhere in `images`
    search = search_best_hypothesis(foreground, map_count or MAX_MAP_COUNT, rng, budget)

    def compute_penalized_error(maps: AffineMaps) -> float:
        return (search.compute_attractor_error(maps) + ERROR_OFFSET) * len(maps.offset) ** 0.5

    candidate_systems = [search.get_maps()] if search.cover.selected else []
    if not search.has_acceptable_fit():
        # The image search keeps every copy inside the foreground. For a shape that is not self-similar, copies that
        # may extend beyond it can give a closer attractor.
        fallback_budget = budget.create_child(FALLBACK_BUDGET_FRACTION)
        candidate_systems.append(_fit_pixels_as_points(mask, map_count or FALLBACK_MAP_COUNT, rng, fallback_budget))
        candidate_systems.sort(key=compute_penalized_error)

    maps = search.refine_on_pixels(candidate_systems[0])
    if map_count is not None:
        maps = expand_to_map_count(maps, map_count)
    order = np.argsort(-maps.probabilities)
    return AffineMaps(maps.linear[order], maps.offset[order], maps.probabilities[order])


def _fit_pixels_as_points(mask: np.ndarray, map_count: int, rng: np.random.Generator, budget: TimeBudget) -> AffineMaps:
    """Run the point search on the centers of the foreground pixels, and return its maps in image coordinates."""
    x, y = compute_foreground_centers(mask).T
    order = np.lexsort((y, x))  # any order would do, but it determines which result a seed gives
    points = np.array([x[order], y[order]]).T

    mean = points.mean(0)
    scale = points.var(0).mean() ** 0.5
    constraints = ContractionConstraints(DEFAULT_TARGET)
    maps = search_maps((points - mean) / scale, map_count, rng, budget, constraints, use_image_search=False)
    return maps.change_coordinates(scale * np.eye(2), mean)
