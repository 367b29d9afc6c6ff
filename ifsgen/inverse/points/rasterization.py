"""Find many maps for points in the plane, by rasterizing the points and running the image search on the result.

Evolution must get all maps right at once, which becomes slow beyond a few maps. The image search finds them one at a
time. It ignores the density of the points, so a descent on the Fourier loss then fits the probabilities.
"""

import numpy as np

from ifsgen.inverse.images.hypotheses import ImageHypothesis
from ifsgen.inverse.images.search import ImageMapSearch
from ifsgen.inverse.packing import expand_to_map_count, pack_maps
from ifsgen.inverse.points.evolution import Candidate, EvolutionarySearch, SearchContext
from ifsgen.inverse.points.fourier_loss import MAX_COORDINATE
from ifsgen.inverse.validation import MAX_MAP_COUNT

IMAGE_SIDE = 512  # in pixels
MIN_POINT_COUNT = 1000  # fewer points show no boundary to match
MIN_REMAINING_SECONDS = 1
BUDGET_FRACTION = 0.6

# The image search runs in three phases, and is abandoned if the first finds too few trusted maps (see
# `CandidateMap.is_trusted`), or if the second leaves too large a collage error.
FIRST_PHASE_ROUND_COUNT = 3
MIN_TRUSTED_MAPS_AFTER_FIRST_PHASE = 2
SECOND_PHASE_ROUND_COUNT = 6
MAX_COLLAGE_ERROR_AFTER_SECOND_PHASE = 0.1
THIRD_PHASE_ROUND_COUNT = 14


def search_rasterized_points(context: SearchContext, map_count: int | None) -> Candidate | None:
    """Return the system of `map_count` maps, or of the fewest maps, that the image search finds for the points.

    Return None if the points are not in the plane, if there are too few points or seconds, or if the search fails.
    """
    points = context.points[(np.abs(context.points) < MAX_COORDINATE).all(1)]
    if points.shape[1] != 2 or len(points) < MIN_POINT_COUNT:
        return None
    extents = np.ptp(points, axis=0)
    if extents.min() == 0 or context.budget.remaining_seconds < MIN_REMAINING_SECONDS:
        return None

    origin = points.min(0)
    pixel_size = extents.max() / IMAGE_SIDE
    x, y = ((points - origin) / pixel_size).astype(int).T
    foreground = np.zeros((IMAGE_SIDE + 1, IMAGE_SIDE + 1), bool)
    foreground[x, y] = True

    hypothesis = ImageHypothesis.from_foreground(foreground)
    budget = context.budget.create_child(BUDGET_FRACTION)
    search = ImageMapSearch(hypothesis, map_count or MAX_MAP_COUNT, context.rng, budget)
    search.run_rounds(FIRST_PHASE_ROUND_COUNT)
    if len(search.cover.trusted) < MIN_TRUSTED_MAPS_AFTER_FIRST_PHASE:
        return None
    search.run_rounds(SECOND_PHASE_ROUND_COUNT)
    if search.cover.compute_collage_error() > MAX_COLLAGE_ERROR_AFTER_SECOND_PHASE:
        return None
    search.run_rounds(THIRD_PHASE_ROUND_COUNT)

    maps = search.get_maps().change_coordinates(pixel_size * np.eye(2), origin)
    if map_count is not None:
        maps = expand_to_map_count(maps, map_count)
    system = pack_maps(maps)
    return EvolutionarySearch(context, len(system)).descend_from_systems(system[None])
