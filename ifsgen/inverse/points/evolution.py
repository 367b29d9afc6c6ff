"""The global search for a fixed number of maps: an evolutionary algorithm around descent on the Fourier loss.

Each *generation* mutates the best distinct systems so far (the *elite*), adds a few new systems, and descends on all of
them in stages of increasing frequency, discarding the worse systems after each stage. A *run* ends when its best loss
stops falling. Runs are restarted from scratch until two of them reach about the same loss at the noise floor.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.spatial.distance import cdist

from ifsgen.inverse.budget import TimeBudget
from ifsgen.inverse.constraints import ContractionConstraints
from ifsgen.inverse.packing import FloatArray, get_probabilities
from ifsgen.inverse.points.descent import Population, run_descent
from ifsgen.inverse.points.fourier_loss import CharacteristicFunction, FourierLoss
from ifsgen.inverse.points.histogram_loss import GridPyramid
from ifsgen.inverse.points.proposals import ProposalSampler


class DescentStage(NamedTuple):
    """One stage of a generation's descent."""

    max_frequency: float
    frequency_count: int
    step_count: int
    survivor_fraction: float  # of the generation, that enters this stage


# The values for four maps in the plane. Other searches scale `max_frequency` and `frequency_count`.
DESCENT_STAGES = (
    DescentStage(max_frequency=7.0, frequency_count=48, step_count=5, survivor_fraction=1.0),
    DescentStage(max_frequency=12.0, frequency_count=112, step_count=4, survivor_fraction=0.4),
    DescentStage(max_frequency=20.0, frequency_count=320, step_count=3, survivor_fraction=0.12),
)
REFERENCE_PARAMETER_COUNT = 28  # of four maps in the plane
FREQUENCY_COUNT_EXPONENT = 0.75  # more parameters need more frequencies, but less than in proportion
FREQUENCY_SCALE_IN_3D = 0.8  # the table of the characteristic function is much coarser there
LOCAL_DESCENT_STEP_COUNT = 12

# The size of a generation makes one descent step of the middle stage take about this many nominal seconds. Large
# systems therefore come in small generations, which leaves time for many generations.
GENERATION_STEP_SECONDS = 0.015
MIN_GENERATION_SIZE = 4
MAX_GENERATION_SIZE = 64
GENERATION_OVERHEAD_SECONDS = 2e-3
CHILDREN_PER_NEW_SYSTEM = 8  # one system in this many of a generation is new, and the others are mutations
ELITE_SIZE = 12
BASE_STALLED_GENERATIONS = 6  # a full-length run tolerates this many generations without progress, plus one per map

# Two systems are duplicates if their maps, as packed rows, are closer than this on average.
DUPLICATE_DISTANCE = 0.08
# The true system's loss varies around its noise floor, but rarely exceeds it by more than this factor.
MAX_NOISE_RATIO = 1.5
# A loss counts as lower than another only below this fraction of it.
IMPROVEMENT_RATIO = 0.97
PYRAMID_POINT_COUNT = 10_000  # in the histograms against which a candidate's attractor distance is measured


class SearchContext:
    """The data, its precomputed tables, and the state that the searches for all numbers of maps share.

    Args:
        points: The standardized data in random order, of shape `(point_count, dim)`.
        max_map_count: The largest number of maps that will be searched for. It sets the highest frequency.
        rng: The source of all random draws.
        budget: The budget of all the searches together.
        constraints: The feasible set.
    """

    def __init__(
        self,
        points: FloatArray,
        max_map_count: int,
        rng: np.random.Generator,
        budget: TimeBudget,
        constraints: ContractionConstraints,
    ) -> None:
        self.points = points
        self.rng = rng
        self.budget = budget
        self.constraints = constraints
        self.pyramid = GridPyramid(points[:PYRAMID_POINT_COUNT], rng, budget)
        max_frequency = _compute_frequency_scale(max_map_count, points.shape[1]) * DESCENT_STAGES[-1].max_frequency
        self.characteristic_function = CharacteristicFunction(points, max_frequency)


class Candidate(NamedTuple):
    """The best packed system of one run or one descent."""

    system: FloatArray
    loss: float  # the Fourier loss of the last stage
    noise_ratio: float  # `loss` divided by the system's noise floor
    attractor_distance: float  # see `GridPyramid.compute_attractor_distance`

    @property
    def map_count(self) -> int:
        return len(self.system)

    @property
    def is_at_noise_floor(self) -> bool:
        return self.noise_ratio <= MAX_NOISE_RATIO


class EvolutionarySearch:
    """The search for systems of exactly `map_count` maps."""

    def __init__(self, context: SearchContext, map_count: int) -> None:
        self._context = context
        self._map_count = map_count
        self._sampler = ProposalSampler(context.points, map_count, context.rng, context.budget, context.constraints)

        dim = context.points.shape[1]
        example_batch = np.empty((1, map_count, dim * (dim + 1) + 1))
        frequency_scale = _compute_frequency_scale(map_count, dim)
        count_scale = max(1, example_batch.size / REFERENCE_PARAMETER_COUNT) ** FREQUENCY_COUNT_EXPONENT
        self._stage_losses = [
            FourierLoss(
                context.characteristic_function,
                frequency_scale * stage.max_frequency,
                int(count_scale * stage.frequency_count),
            )
            for stage in DESCENT_STAGES
        ]

        affordable_size = GENERATION_STEP_SECONDS / self._stage_losses[1].estimate_seconds(example_batch)
        self._generation_size = int(np.clip(affordable_size, MIN_GENERATION_SIZE, MAX_GENERATION_SIZE))

    def run_until_confirmed(self, initial_candidates: list[Candidate]) -> list[Candidate]:
        """Restart `run` until two candidates agree at the noise floor, or the context's budget is used up.

        The first run starts from `initial_candidates`. The result holds them and the candidate of each run.
        """
        budget = self._context.budget
        initial_systems = [candidate.system for candidate in initial_candidates]
        candidates = [*initial_candidates, self.run(initial_systems, budget)]
        while budget.remaining_seconds > 0 and not _is_confirmed(candidates):
            candidates.append(self.run([], budget))
        return candidates

    def run(
        self, initial_systems: Sequence[FloatArray], budget: TimeBudget, max_stalled_generations: int | None = None
    ) -> Candidate:
        """Evolve `initial_systems` together with new ones, until the loss stops falling or `budget` is used up.

        Args:
            initial_systems: Packed systems to include in the first generation. There may be none.
            budget: The context's budget, or a child of it.
            max_stalled_generations: The number of consecutive generations without progress that ends the run. By
                default it grows with the number of maps.
        """
        if max_stalled_generations is None:
            max_stalled_generations = BASE_STALLED_GENERATIONS + self._map_count
        first_generation = np.array([*initial_systems, *self._sampler.sample_new_systems(self._generation_size)])
        elite = self._descend_in_stages(self._context.constraints.project(first_generation), budget)

        loss_at_last_progress = elite.losses[0]
        stalled_generations = 0
        while stalled_generations < max_stalled_generations and budget.remaining_seconds > 0:
            children = self._descend_in_stages(self._sample_children(elite.systems), budget)
            merged = Population(
                np.concatenate([elite.systems, children.systems]), np.concatenate([elite.losses, children.losses])
            )
            elite = _select_best_distinct(merged, ELITE_SIZE)
            if elite.losses[0] < IMPROVEMENT_RATIO * loss_at_last_progress:
                loss_at_last_progress = elite.losses[0]
                stalled_generations = 0
            else:
                stalled_generations += 1
            budget.charge(GENERATION_OVERHEAD_SECONDS)
        return self._create_candidate(elite)

    def descend_from_systems(self, systems: FloatArray) -> Candidate:
        """Descend from a batch of systems that are nearly right, without mutation, and return the best result."""
        context = self._context
        # Only the last stage is used, because the minima of the low-frequency losses are less accurate.
        population = run_descent(
            self._stage_losses[-1],
            context.constraints.project(systems),
            LOCAL_DESCENT_STEP_COUNT,
            context.budget,
            context.constraints,
        )
        return self._create_candidate(population)

    def descend_from_clusters(self) -> Candidate:
        """Descend from one system of unrotated copies on k-means clusters, without mutation."""
        clustered_system = self._sampler.sample_new_systems(1)
        return self._create_candidate(self._descend_in_stages(clustered_system, self._context.budget))

    def _sample_children(self, elite_systems: FloatArray) -> FloatArray:
        """Return the next generation: mutations of `elite_systems`, which are sorted by loss, and a few new systems."""
        new_count = max(1, self._generation_size // CHILDREN_PER_NEW_SYSTEM)
        # Squaring the uniform numbers favors the best parents.
        parent_ranks = len(elite_systems) * self._context.rng.random(self._generation_size - new_count) ** 2
        mutants = self._sampler.mutate_systems(elite_systems[parent_ranks.astype(int)], donors=elite_systems)
        return np.concatenate([mutants, self._sampler.sample_new_systems(new_count)])

    def _descend_in_stages(self, systems: FloatArray, budget: TimeBudget) -> Population:
        """Run all `DESCENT_STAGES`, and return the distinct survivors by increasing loss."""
        for stage, loss in zip(DESCENT_STAGES, self._stage_losses, strict=True):
            survivor_count = 1
            if budget.remaining_seconds > 0:
                survivor_count = max(1, round(stage.survivor_fraction * self._generation_size))
            population = run_descent(
                loss, systems[:survivor_count], stage.step_count, budget, self._context.constraints
            )
            population = _select_best_distinct(population, self._generation_size)
            systems = population.systems
        return population

    def _create_candidate(self, population: Population) -> Candidate:
        best_index = population.losses.argmin()
        system = population.systems[best_index]
        loss = population.losses[best_index]
        noise_floor = self._stage_losses[-1].estimate_noise_floor(system)
        attractor_distance = self._context.pyramid.compute_attractor_distance(system)
        return Candidate(system, loss, loss / (noise_floor + 1e-30), attractor_distance)


def _compute_frequency_scale(map_count: int, dim: int) -> float:
    """Return the factor on the stages' frequencies. More maps have smaller copies, which show at higher frequencies."""
    scale = max(1, map_count ** (1 / dim) / 2)
    return scale * FREQUENCY_SCALE_IN_3D if dim == 3 else scale


def _is_confirmed(candidates: list[Candidate]) -> bool:
    """Return whether the two best candidates at the noise floor have about the same loss.

    One such candidate is not enough, because the noise can hide a wrong map of low probability.
    """
    losses = sorted(candidate.loss for candidate in candidates if candidate.is_at_noise_floor)
    return len(losses) > 1 and losses[0] >= IMPROVEMENT_RATIO * losses[1]


def _select_best_distinct(population: Population, max_count: int) -> Population:
    """Return up to `max_count` systems by increasing loss, without those that duplicate a better one.

    The distance from one system to another is the probability-weighted mean distance from each of its maps to the
    other's nearest map, so the order of the maps does not matter.
    """
    order = population.losses.argsort()
    systems = population.systems[order]
    losses = population.losses[order]

    system_count, map_count, parameters_per_map = systems.shape
    all_maps = systems.reshape(-1, parameters_per_map)
    map_distances = cdist(all_maps, all_maps).reshape(system_count, map_count, system_count, map_count)
    system_distances = np.einsum("ajb,aj->ab", map_distances.min(3), get_probabilities(systems))
    is_distinct = ~np.tril(system_distances < DUPLICATE_DISTANCE, -1).any(1)
    return Population(systems[is_distinct][:max_count], losses[is_distinct][:max_count])
