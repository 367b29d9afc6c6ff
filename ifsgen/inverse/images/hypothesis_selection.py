"""Decide how an image was drawn, by running a few rounds of the search under each plausible hypothesis.

The hypothesis of an exact drawing comes first. As long as no search has an acceptable fit, every alternative is tried.
After that, an alternative is tried only if the best fit shows evidence of the defect that the alternative undoes,
and it wins only with an acceptable fit of fewer maps.
"""

import numpy as np

from ifsgen.inverse.budget import TimeBudget
from ifsgen.inverse.images.canvas import MAX_SEARCH_SIDE
from ifsgen.inverse.images.cover import MAX_COLLAGE_ERROR
from ifsgen.inverse.images.hypotheses import NO_DOWNSAMPLING, ImageHypothesis, generate_alternative_hypotheses
from ifsgen.inverse.images.search import ROUND_SECONDS, ImageMapSearch
from ifsgen.inverse.images.thinning import thin_foreground

# The trial of each hypothesis is limited to a number of rounds and to a fraction of the remaining time.
EXACT_TRIAL_ROUND_COUNT = 12
EXACT_TRIAL_BUDGET_FRACTION = 0.4
ALTERNATIVE_TRIAL_ROUND_COUNT = 7
ALTERNATIVE_TRIAL_BUDGET_FRACTION = 0.3
MIN_SECONDS_FOR_TRIAL = 2 * ALTERNATIVE_TRIAL_ROUND_COUNT * ROUND_SECONDS
# The best search then continues. Without an acceptable fit, more time is left for the fallback to the point search.
FINAL_BUDGET_FRACTION_WITH_FIT = 0.85
FINAL_BUDGET_FRACTION_WITHOUT_FIT = 0.6

# A fit with this few maps and this low an error is taken to show that the image was not cropped.
MAX_UNCROPPED_MAP_COUNT = 3
MAX_UNCROPPED_COLLAGE_ERROR = MAX_COLLAGE_ERROR / 10
MAX_AREA_RATIO_OF_THIN_STROKE = 1.4  # the copies' total area over the foreground's; more indicates a thick stroke


def search_best_hypothesis(
    foreground: np.ndarray, max_map_count: int, rng: np.random.Generator, budget: TimeBudget
) -> ImageMapSearch:
    """Return the finished search under the best hypothesis. It need not have an acceptable fit, or any map.

    Args:
        foreground: The mask of the image, indexed `[x, y]`.
        max_map_count: The largest number of maps to select.
        rng: The source of all random draws.
        budget: A part of it is left for `ImageMapSearch.refine_on_pixels`.
    """
    exact = ImageHypothesis.from_foreground(foreground)
    centerline = thin_foreground(foreground, MAX_SEARCH_SIDE)
    thinned = None if centerline is None else ImageHypothesis.from_foreground(centerline, is_thinned=True)

    best = ImageMapSearch(exact, max_map_count, rng, budget)
    best.run_rounds(EXACT_TRIAL_ROUND_COUNT, EXACT_TRIAL_BUDGET_FRACTION)
    has_fit = best.has_acceptable_fit()

    for hypothesis in generate_alternative_hypotheses(exact, thinned):
        max_winning_count = _compute_max_winning_map_count(best, hypothesis)
        if (has_fit and max_winning_count == 0) or budget.remaining_seconds <= MIN_SECONDS_FOR_TRIAL:
            continue
        trial = ImageMapSearch(hypothesis, max_map_count, rng, budget)
        trial.run_rounds(ALTERNATIVE_TRIAL_ROUND_COUNT, ALTERNATIVE_TRIAL_BUDGET_FRACTION)
        if hypothesis.is_cropped and trial.cover.compute_collage_error() < best.cover.compute_collage_error() / 2:
            max_winning_count += 1  # with half the error, a crop also wins with the same number of maps

        if trial.has_acceptable_fit():
            if not has_fit or len(trial.cover.selected) <= max_winning_count:
                best = trial
                has_fit = True
        elif not has_fit and len(trial.cover.trusted) > len(best.cover.trusted) + 1:
            best = trial  # with clearly more trusted maps, it is likelier to reach a fit in further rounds

    best.run_rounds(budget_fraction=FINAL_BUDGET_FRACTION_WITH_FIT if has_fit else FINAL_BUDGET_FRACTION_WITHOUT_FIT)
    if thinned is not None and not best.hypothesis.is_thinned:
        # The maps may have been found despite a thick stroke. The final fit then shows which foreground is right.
        best.refinement_hypotheses.append(thinned._replace(is_cropped=best.hypothesis.is_cropped))
    return best


def _compute_max_winning_map_count(best: ImageMapSearch, alternative: ImageHypothesis) -> int:
    """Return the most maps with which `alternative` would replace `best`, or 0 if `best` gives no reason to try it."""
    map_count = len(best.cover.selected)
    if alternative.is_cropped:
        # Small copies can cover what a crop has left of a copy, while the true copy extends beyond the crop.
        if map_count > MAX_UNCROPPED_MAP_COUNT or best.cover.compute_collage_error() > MAX_UNCROPPED_COLLAGE_ERROR:
            return map_count - 1
        return 0

    essential_count = best.cover.count_essential_maps()
    if not _has_evidence_for_alternative(best, alternative, essential_count):
        return 0
    # The alternative must save a third of the maps, or all those that are not essential.
    two_thirds = 2 * map_count // 3
    return max(two_thirds, essential_count) if essential_count < map_count else two_thirds


def _has_evidence_for_alternative(search: ImageMapSearch, alternative: ImageHypothesis, essential_count: int) -> bool:
    """Return whether the maps of `search` appear to compensate for the defect that `alternative` undoes."""
    map_count = len(search.cover.selected)
    trusted_count = len(search.cover.trusted)
    x_factor, y_factor = alternative.downsampling

    if x_factor != y_factor:
        # A stretch makes rotated copies too anisotropic to match, so fillers replace them.
        return trusted_count < map_count - 1
    if alternative.downsampling != NO_DOWNSAMPLING:
        # A drawing of limited depth has solid cells at its last level, and fillers cover them.
        return essential_count <= map_count // 2 or essential_count <= trusted_count < map_count
    if alternative.is_thinned:
        # Copies are thinner than a thick stroke, so they are selected twice, or together with fillers.
        total_area = sum(candidate.area for candidate in search.cover.selected)
        foreground_area = len(search.canvas.foreground_indices)
        return essential_count < map_count or total_area > MAX_AREA_RATIO_OF_THIN_STROKE * foreground_area
    return False
