"""The entry point for points: run the searches, and select the number of maps if it is not given.

Without a given number, the search has four phases:

1. Try numbers of maps, the cheapest searches first, until a candidate reaches the noise floor.
2. Remove one map at a time, for as long as the loss stays at the noise floor.
3. Try more maps again, because the noise of the Fourier loss can hide a rare map, or two small copies taken for one.
4. Select among the candidates at the noise floor by the Bayesian information criterion (BIC).
"""

from collections.abc import Iterator

import numpy as np

from ifsgen.inverse.budget import TimeBudget
from ifsgen.inverse.constraints import DEFAULT_TARGET, ContractionConstraints
from ifsgen.inverse.packing import FloatArray, expand_to_map_count, pack_maps, sample_attractor, unpack_maps
from ifsgen.inverse.points.evolution import MAX_NOISE_RATIO, Candidate, EvolutionarySearch, SearchContext
from ifsgen.inverse.points.histogram_loss import HistogramGrid
from ifsgen.inverse.points.proposals import add_rare_map, propose_map_removals, propose_map_splits
from ifsgen.inverse.points.rasterization import search_rasterized_points
from ifsgen.inverse.points.refinement import refine_system
from ifsgen.inverse.validation import MAX_MAP_COUNT, validate_map_count, validate_points
from ifsgen.systems.affine import AffineMaps

# The fixed amounts of work when there is no time limit.
NOMINAL_SECONDS_WITH_MAP_COUNT = 8.0
NOMINAL_SECONDS_WITHOUT_MAP_COUNT = 14.0
MAX_POINT_COUNT = 50_000
MAX_SMALL_MAP_COUNT = 4  # up to this number of maps, evolution is faster than the image search

# Phase 1. One descent from k-means clusters is so fast that all these numbers are tried before the long runs.
CLUSTERED_MAP_COUNTS = range(8, MAX_MAP_COUNT + 1)
LONG_RUN_MAP_COUNTS = (3, 4, 2, 5, 3, 6, 4, 8, 10, 12)
LONG_RUN_PASS_COUNT = 2
RUN_BUDGET_FRACTION = 0.4
SHORT_RUN_STALLED_GENERATIONS = 4
# A run starts from the best few earlier candidates that have at most MAX_MISSING_MAP_COUNT maps fewer.
MAX_WARM_START_COUNT = 4
MAX_MISSING_MAP_COUNT = 2

# Phase 2.
MIN_MAP_COUNT = 2  # the attractor of one map is a single point
REMOVAL_PROPOSAL_COUNT = 6
REMOVAL_DESCENT_PROPOSAL_COUNT = 2  # a plain descent from this many proposals is tried before a run from all of them
REMOVAL_BUDGET_FRACTION = 0.5
NEIGHBOR_RUN_STALLED_GENERATIONS = 3  # for runs from a candidate with one map more or fewer, also in phase 3

# Phase 3. A system of up to MAX_MAP_COUNT_FOR_RARE_MAP maps gets one rare map; a larger one has maps split and removed.
MAX_MAP_COUNT_FOR_RARE_MAP = 2 * MAX_SMALL_MAP_COUNT
RARE_MAP_PROPOSAL_COUNT = 8
RARE_MAP_REFINEMENT_SECONDS = 1.5
MIN_SECONDS_FOR_RARE_MAP_REFINEMENT = 1
MIN_NOISE_RATIO_FOR_RARE_MAP_REFINEMENT = 0.9  # a lower loss leaves nothing for another map to explain
MAP_COUNT_CHANGES = (+1, +1, +1, +1, -1, -1, -1)
REMOVAL_PROPOSAL_COUNT_AFTER_SPLITS = 4

# Phase 4. The loss of a small system has few degrees of freedom and so a high variance, which this limit allows for.
MAX_NOISE_RATIO_OF_SMALL_SYSTEMS = 2 * MAX_NOISE_RATIO
MAX_COMPARED_MAP_COUNTS = 6
BIC_GRID_SPACINGS = (0.15, 0.075)  # coarse enough to be insensitive to the small errors of unrefined maps
BIC_SAMPLE_COUNT = 200_000
# If nothing reaches the noise floor, twice as many maps must divide `Candidate.attractor_distance` by this factor.
MIN_IMPROVEMENT_PER_DOUBLING = 1.25


def fit_maps_to_points(
    points: FloatArray,
    map_count: int | None = None,
    *,
    seed: int,
    seconds: float | None,
    target: float = DEFAULT_TARGET,
) -> AffineMaps:
    """Search for affine maps and probabilities whose invariant measure fits `points`.

    Pass the result to `refine_maps` for full precision.

    Args:
        points: Shape `(point_count, dim)`, with `dim` from 1 to 3. They must be centered, with a variance of 1 on
            average over the axes.
        map_count: The number of maps to return. If None, select it by the Bayesian information criterion.
        seed: The seed of all random draws.
        seconds: The wall-clock limit. If None, the amount of work is fixed, and the result depends only on `seed`.
        target: The upper limit on the W₂ contraction constant of the result.

    Raises:
        IfsgenError: If `points` has an unsupported shape or non-finite values, or another argument is out of range.
    """
    validate_map_count(map_count)
    nominal_seconds = NOMINAL_SECONDS_WITHOUT_MAP_COUNT if map_count is None else NOMINAL_SECONDS_WITH_MAP_COUNT
    budget = TimeBudget(seconds, nominal_seconds)
    return search_maps(points, map_count, np.random.default_rng(seed), budget, ContractionConstraints(target))


def search_maps(
    points: FloatArray,
    map_count: int | None,
    rng: np.random.Generator,
    budget: TimeBudget,
    constraints: ContractionConstraints,
    use_image_search: bool = True,
) -> AffineMaps:
    """Run `fit_maps_to_points` with the caller's generator, budget and constraints.

    With a given `map_count`, `use_image_search=False` leaves out `search_rasterized_points`.
    """
    points = validate_points(points)
    points = rng.choice(points, min(MAX_POINT_COUNT, len(points)), replace=False)  # also shuffles them
    context = SearchContext(points, map_count or MAX_MAP_COUNT, rng, budget, constraints)
    if map_count is None:
        candidates = _search_all_map_counts(context)
    else:
        candidates = _search_given_map_count(context, map_count, use_image_search)

    finalists = [candidate for candidate in candidates if candidate.is_at_noise_floor]
    if not finalists:
        # The data may not be self-similar, and then a lower collage error need not mean a closer attractor.
        return unpack_maps(min(candidates, key=_compute_penalized_distance).system)

    if map_count is None:
        finalists += [
            candidate
            for candidate in candidates
            if candidate.map_count <= MAX_SMALL_MAP_COUNT
            and MAX_NOISE_RATIO < candidate.noise_ratio < MAX_NOISE_RATIO_OF_SMALL_SYSTEMS
        ]
    return unpack_maps(_select_by_bic(finalists, points))


def _search_given_map_count(context: SearchContext, map_count: int, use_image_search: bool) -> list[Candidate]:
    initial_candidates = []
    if use_image_search and map_count > MAX_SMALL_MAP_COUNT:
        candidate = search_rasterized_points(context, map_count)
        if candidate is not None:
            if candidate.is_at_noise_floor:
                return [candidate]
            initial_candidates.append(candidate)
    return EvolutionarySearch(context, map_count).run_until_confirmed(initial_candidates)


def _search_all_map_counts(context: SearchContext) -> list[Candidate]:
    """Return the candidates of phases 1 to 3."""
    candidates: list[Candidate] = []
    for candidate in _generate_candidates(context, earlier_candidates=candidates):
        candidates.append(candidate)
        if context.budget.remaining_seconds <= 0 or candidate.is_at_noise_floor:
            break
    phase_one_result = candidates[-1]

    candidates += _search_fewer_maps(context, phase_one_result)
    if not phase_one_result.is_at_noise_floor or context.budget.remaining_seconds <= 0:
        return candidates

    if phase_one_result.map_count <= MAX_MAP_COUNT_FOR_RARE_MAP:
        return candidates + _search_additional_rare_map(context, phase_one_result)
    smallest_system = min((candidate.system for candidate in candidates if candidate.is_at_noise_floor), key=len)
    return candidates + _split_and_remove_maps(context, smallest_system)


def _generate_candidates(context: SearchContext, earlier_candidates: list[Candidate]) -> Iterator[Candidate]:
    """Run the searches of phase 1 lazily. The caller appends each result to `earlier_candidates`, for warm starts."""
    for map_count in range(MIN_MAP_COUNT, MAX_SMALL_MAP_COUNT + 1):
        yield _evolve_with_warm_start(context, map_count, earlier_candidates, SHORT_RUN_STALLED_GENERATIONS)

    candidate = search_rasterized_points(context, map_count=None)
    if candidate is not None:
        yield candidate
        yield _evolve_with_warm_start(context, candidate.map_count, earlier_candidates, SHORT_RUN_STALLED_GENERATIONS)

    for map_count in CLUSTERED_MAP_COUNTS:
        yield EvolutionarySearch(context, map_count).descend_from_clusters()

    for _ in range(LONG_RUN_PASS_COUNT):
        for map_count in LONG_RUN_MAP_COUNTS:
            yield _evolve_with_warm_start(context, map_count, earlier_candidates)


def _evolve_with_warm_start(
    context: SearchContext,
    map_count: int,
    earlier_candidates: list[Candidate],
    max_stalled_generations: int | None = None,
) -> Candidate:
    """Run one evolution whose first generation includes the best earlier candidates, expanded to `map_count` maps."""
    sources = [
        candidate for candidate in earlier_candidates if 0 <= map_count - candidate.map_count <= MAX_MISSING_MAP_COUNT
    ]
    sources.sort(key=lambda candidate: candidate.noise_ratio)
    initial_systems = [
        pack_maps(expand_to_map_count(unpack_maps(source.system), map_count))
        for source in sources[:MAX_WARM_START_COUNT]
    ]
    search = EvolutionarySearch(context, map_count)
    return search.run(initial_systems, context.budget.create_child(RUN_BUDGET_FRACTION), max_stalled_generations)


def _search_fewer_maps(context: SearchContext, candidate: Candidate) -> list[Candidate]:
    """Remove one map at a time from `candidate` while it stays at the noise floor, and return all attempts."""
    attempts = []
    while candidate.map_count > MIN_MAP_COUNT and context.budget.remaining_seconds > 0 and candidate.is_at_noise_floor:
        search = EvolutionarySearch(context, candidate.map_count - 1)
        proposals = propose_map_removals(candidate.system, REMOVAL_PROPOSAL_COUNT)
        candidate = search.descend_from_systems(proposals[:REMOVAL_DESCENT_PROPOSAL_COUNT])
        attempts.append(candidate)
        if not candidate.is_at_noise_floor:
            budget = context.budget.create_child(REMOVAL_BUDGET_FRACTION)
            candidate = search.run(list(proposals), budget, NEIGHBOR_RUN_STALLED_GENERATIONS)
            attempts.append(candidate)
    return attempts


def _search_additional_rare_map(context: SearchContext, fit: Candidate) -> list[Candidate]:
    """Return candidates with the maps of `fit` and one more map of low probability, such as a fern's stem."""
    budget = context.budget
    search = EvolutionarySearch(context, fit.map_count + 1)
    proposals = [add_rare_map(fit.system, context.points, context.rng) for _ in range(RARE_MAP_PROPOSAL_COUNT)]
    attempts = [search.run(proposals, budget.create_child(RUN_BUDGET_FRACTION), NEIGHBOR_RUN_STALLED_GENERATIONS)]

    # The histogram loss locates a rare map better than the Fourier loss does.
    if (
        fit.noise_ratio > MIN_NOISE_RATIO_FOR_RARE_MAP_REFINEMENT
        and budget.remaining_seconds > MIN_SECONDS_FOR_RARE_MAP_REFINEMENT
    ):
        refinement_budget = budget.create_child(RARE_MAP_REFINEMENT_SECONDS / budget.remaining_seconds)
        system = refine_system(context.points, proposals[0], context.rng, refinement_budget, context.constraints)
        attempts.append(search.descend_from_systems(system[None]))
    return attempts


def _split_and_remove_maps(context: SearchContext, system: FloatArray) -> list[Candidate]:
    """Apply `MAP_COUNT_CHANGES` to `system` one after the other, with a descent after each, and return all attempts.

    Copies that are stretched over a gap move to their true positions when a map is added, and most of them stay there
    when a map is removed again.
    """
    attempts = []
    for change in MAP_COUNT_CHANGES:
        map_count = len(system) + change
        if map_count > MAX_MAP_COUNT or context.budget.remaining_seconds <= 0:
            continue
        if change > 0:
            proposals = propose_map_splits(system)
        else:
            proposals = propose_map_removals(system, REMOVAL_PROPOSAL_COUNT_AFTER_SPLITS)
        attempts.append(EvolutionarySearch(context, map_count).descend_from_systems(proposals))
        system = attempts[-1].system
    return attempts


def _compute_penalized_distance(candidate: Candidate) -> float:
    return candidate.attractor_distance * MIN_IMPROVEMENT_PER_DOUBLING ** np.log2(candidate.map_count)


def _select_by_bic(candidates: list[Candidate], points: FloatArray) -> FloatArray:
    """Take the system with the lowest loss for each number of maps, and return the one with the lowest BIC.

    Only the `MAX_COMPARED_MAP_COUNTS` smallest numbers are compared. The likelihood is that of `points` under
    histograms of the system's attractor.
    """
    by_decreasing_loss = sorted(candidates, key=lambda candidate: -candidate.loss)
    best_by_map_count = {candidate.map_count: candidate.system for candidate in by_decreasing_loss}
    systems = sorted(best_by_map_count.values(), key=len)[:MAX_COMPARED_MAP_COUNTS]
    if len(systems) == 1:
        return systems[0]

    grids = [HistogramGrid(points, spacing) for spacing in BIC_GRID_SPACINGS]

    def compute_bic(system: FloatArray) -> float:
        samples = sample_attractor(system, BIC_SAMPLE_COUNT, np.random.default_rng(0))
        log_likelihood = len(points) * np.mean([grid.compute_log_likelihood(samples) for grid in grids])
        return system.size * np.log(len(points)) - 2 * log_likelihood

    return min(systems, key=compute_bic)
