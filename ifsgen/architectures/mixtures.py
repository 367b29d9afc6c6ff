"""`moe`, `affine` and `gated_moe`: mixtures of experts, with their sizes and training recipes."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from ifsgen.architectures.base import SINKHORN_BATCH_SIZE, Architecture, Budget, ModelContext, Recipe
from ifsgen.architectures.options import (
    ComponentCount,
    OptionalHiddenDim,
    Radius,
    require_weight_memory,
    to_optional_radius,
)
from ifsgen.config import PICTURE_DATA_NAME
from ifsgen.systems import Block, LinearGate, MixtureOfExperts, MlpExperts, get_last_layer

# Each expert starts from one cluster of the data. With fewer rows, the cluster's covariance is mostly noise.
MIN_ROWS_PER_EXPERT = 40
MIN_ROWS_PER_EXPERT_AND_AXIS = 6
# Every expert needs several points of each batch of `loss=sinkhorn`.
MIN_SINKHORN_POINTS_PER_EXPERT = 16
# The cost of a training step grows with the expert count times the dimension.
MAX_EXPERT_COUNT_TIMES_DIM = 2**14
MIN_HIDDEN_DIM = 16
# The largest mixtures that the search for affine maps initializes by default.
MAX_SEARCHED_MAP_COUNT = 32
MAX_SEARCHED_GATED_EXPERT_COUNT = 8
# The size of `model=affine` until the search has found the number of maps.
DEFAULT_AFFINE_MAP_COUNT = 4


@dataclass(kw_only=True)
class MoeArchitecture(Architecture):
    """A mixture of MLP experts, drawn with probabilities that ignore the state.

    Attributes:
        experts: The number of experts.
        hidden: The hidden dimension of each expert, or 0 for affine experts.
    """

    experts: ComponentCount
    hidden: OptionalHiddenDim

    is_independent_mixture = True
    supports_labels = True

    @classmethod
    def get_default_options(cls, context: ModelContext) -> dict[str, Any]:
        is_alone = context.is_single_layer
        size = choose_mixture_size(context, preserves_variance=is_alone, is_lone_moe=is_alone)
        return {"experts": size.expert_count, "hidden": size.hidden_dim}

    @classmethod
    def get_recipe(cls, context: ModelContext, block: Block) -> Recipe:
        return get_mixture_recipe(context, block, preserves_variance=context.is_single_layer)

    def build(self, dim: int) -> Block:
        return MixtureOfExperts(dim, _build_experts(dim, self.experts, self.hidden))

    @property
    def component_count(self) -> int:
        return self.experts


@dataclass(kw_only=True)
class AffineArchitecture(Architecture):
    """A classical IFS: affine maps, drawn with probabilities that ignore the state.

    Attributes:
        experts: The number of maps.
    """

    experts: ComponentCount

    is_independent_mixture = True
    supports_labels = True

    @classmethod
    def get_default_options(cls, context: ModelContext) -> dict[str, Any]:
        if context.statistics.map_count:
            return {"experts": context.statistics.map_count}
        if context.is_single_layer and context.is_low_dimensional:
            return {"experts": DEFAULT_AFFINE_MAP_COUNT}
        size = choose_mixture_size(context, preserves_variance=cls._is_alone_on_wide_latents(context))
        return {"experts": size.expert_count}

    @classmethod
    def get_recipe(cls, context: ModelContext, block: Block) -> Recipe:
        return get_mixture_recipe(context, block, preserves_variance=cls._is_alone_on_wide_latents(context))

    @staticmethod
    def _is_alone_on_wide_latents(context: ModelContext) -> bool:
        """On narrower data the maps are meant to draw a fractal, and are not set up to preserve the variance."""
        return context.is_single_layer and "leading" in context.config.model

    def build(self, dim: int) -> Block:
        return MixtureOfExperts(dim, _build_experts(dim, self.experts, hidden_dim=0))

    @property
    def component_count(self) -> int:
        return self.experts


@dataclass(kw_only=True)
class GatedMoeArchitecture(Architecture):
    """A place-dependent mixture of MLP experts, drawn by a linear gate. As a model, it follows a noise injection.

    Attributes:
        experts: The number of experts.
        hidden: The hidden dimension of each expert, or 0 for affine experts.
        radius: The radius of the ball that inputs are projected onto, which the Lipschitz bound needs.
    """

    experts: ComponentCount
    hidden: OptionalHiddenDim
    radius: Radius

    @classmethod
    def get_default_layers(cls, name: str) -> list[str]:
        return ["mixing", name]

    @classmethod
    def get_default_options(cls, context: ModelContext) -> dict[str, Any]:
        size = choose_mixture_size(context)
        # Noise certifies any layer that follows it, so the gate then needs no ball.
        radius = math.inf if context.starts_with_noise else context.statistics.radius
        return {"experts": size.expert_count, "hidden": size.hidden_dim, "radius": radius}

    @classmethod
    def get_recipe(cls, context: ModelContext, block: Block) -> Recipe:
        return get_mixture_recipe(context, block)

    def build(self, dim: int) -> Block:
        experts = _build_experts(dim, self.experts, self.hidden)
        return MixtureOfExperts(dim, experts, LinearGate(dim, self.experts), to_optional_radius(self.radius))

    @property
    def component_count(self) -> int:
        return self.experts


def _build_experts(dim: int, expert_count: int, hidden_dim: int) -> MlpExperts:
    require_weight_memory(expert_count * dim * (dim + 2 * hidden_dim))
    return MlpExperts(dim, expert_count, hidden_dim)


class MixtureSize(NamedTuple):
    expert_count: int
    hidden_dim: int


def choose_mixture_size(
    context: ModelContext, *, preserves_variance: bool = False, is_lone_moe: bool = False
) -> MixtureSize:
    """Choose as many experts as the data has rows for and the objective can train, and at least one per label.

    Args:
        context: The data and the settings.
        preserves_variance: Whether the choice of expert alone must supply the data's variance, with no noise layer.
        is_lone_moe: Whether the mixture is `model=moe`, which gets more experts than other single layers.
    """
    if context.is_low_dimensional:
        size = _choose_low_dimensional_size(context, is_lone_moe)
    else:
        size = _choose_high_dimensional_size(context, preserves_variance, is_lone_moe)

    expert_count = size.expert_count
    if context.config.loss.name == "sinkhorn":
        batch_size = context.config.train.batch or SINKHORN_BATCH_SIZE
        expert_count = min(expert_count, batch_size // MIN_SINKHORN_POINTS_PER_EXPERT)
    return MixtureSize(max(2, expert_count, context.statistics.label_count), size.hidden_dim)


def _choose_low_dimensional_size(context: ModelContext, is_lone_moe: bool) -> MixtureSize:
    if not context.is_single_layer:
        max_count = 256
    elif is_lone_moe and not context.requests_random_weights:
        # Without noise, an expert fills its cluster with a small copy of the whole attractor, gaps included, so it
        # takes more experts to cover the data.
        max_count = 384
    else:
        max_count = 128
    return MixtureSize(min(max_count, context.statistics.points // MIN_ROWS_PER_EXPERT), MIN_HIDDEN_DIM)


def _choose_high_dimensional_size(context: ModelContext, preserves_variance: bool, is_lone_moe: bool) -> MixtureSize:
    dim = context.statistics.dim
    row_count = context.statistics.points

    rows_per_expert = MIN_ROWS_PER_EXPERT_AND_AXIS * dim
    if context.requests_random_weights:
        max_count = 64
    else:
        # Each expert starts from its own cluster, and many small clusters fit best.
        max_count = 384
        rows_per_expert = min(rows_per_expert, 64 + 2 * dim)
    expert_count = min(max_count, row_count // max(MIN_ROWS_PER_EXPERT, rows_per_expert))

    affordable_count = MAX_EXPERT_COUNT_TIMES_DIM // dim
    if preserves_variance:
        # The experts' offsets must span every direction.
        expert_count = max(expert_count, dim + 1)
        hidden_dim = MIN_HIDDEN_DIM
    else:
        # 16 hidden units for every 45 rows of a cluster, up to 96.
        cluster_size = row_count // max(2, min(expert_count, affordable_count))
        hidden_dim = MIN_HIDDEN_DIM * max(1, min(6, cluster_size // 45))

    if is_lone_moe:
        affordable_count = max(affordable_count, dim // 2)
    return MixtureSize(min(expert_count, affordable_count), hidden_dim)


def get_mixture_recipe(context: ModelContext, block: Block, *, preserves_variance: bool = False) -> Recipe:
    """Return the recipe for a `block` that ends in a mixture of `MlpExperts`, and the generic recipe for any other.

    Args:
        context: The data and the settings.
        block: The whole model.
        preserves_variance: As for `choose_mixture_size`.
    """
    mixture = get_last_layer(block)
    acts_on_points = block.dim == context.statistics.dim
    if not (isinstance(mixture, MixtureOfExperts) and isinstance(mixture.experts, MlpExperts) and acts_on_points):
        return Architecture.get_recipe(context, block)

    expert_count = mixture.experts.count
    initializer = _choose_initializer(context, mixture, mixture.experts)
    objective = "experts" if _can_train_experts_separately(context) else "batches"
    if context.choose_objective(objective) == "experts":
        budget = _choose_per_expert_budget(context, expert_count)
    else:
        budget = _choose_whole_batch_budget(context, block, expert_count, context.choose_initializer(initializer))

    is_gated_after_noise = not mixture.is_independent and bool(block.get_noise_certificates())
    initializer_options: dict[str, Any] = {
        "turn": preserves_variance and not context.is_low_dimensional,
        "lean": 1.0 if is_gated_after_noise else 0.0,
    }
    if initializer == "best":
        initializer_options["of"] = ["moments", "search"]
    return Recipe(
        budget=budget,
        initializer=initializer,
        initializer_options=initializer_options,
        objective=objective,
        preserves_variance=preserves_variance,
    )


def _choose_initializer(context: ModelContext, mixture: MixtureOfExperts, experts: MlpExperts) -> str:
    if context.is_single_layer and context.is_low_dimensional:
        if mixture.is_independent and not experts.hidden_dim and experts.count <= MAX_SEARCHED_MAP_COUNT:
            return "search"
        if not mixture.is_independent and experts.count <= MAX_SEARCHED_GATED_EXPERT_COUNT:
            # Only the search finds rotated maps. But it assumes a constant gate, and may find rotations that suit no
            # linear gate, so it competes with moment matching.
            return "best"
    return "moments"


def _can_train_experts_separately(context: ModelContext) -> bool:
    """Only after a noise injection is an expert's input varied enough for it to generate its whole cluster."""
    config = context.config
    has_batch_options = "block" in config.loss or "annealing" in config.loss
    needs_whole_batches = context.requests_random_weights or has_batch_options or bool(config.train.pool)
    return context.is_noise_then_mixture and not needs_whole_batches


def _choose_per_expert_budget(context: ModelContext, expert_count: int) -> Budget:
    if context.is_low_dimensional:
        return Budget(batch_size=48 * expert_count, step_count=100, learning_rate=0.003)

    # A small cluster has little to teach beyond its moments, which the initializer has already matched.
    cluster_size = context.statistics.points // expert_count
    step_count = min(1100, 1 + cluster_size**2 * max(12, context.statistics.dim) // 864)
    if context.config.space.name == "table":
        # The table space's latents are nearly Gaussian, so longer training only costs time.
        step_count = min(step_count, 150)
    points_per_expert = max(64, min(96, 24_576 // expert_count))
    return Budget(batch_size=points_per_expert * expert_count, step_count=step_count, learning_rate=0.007)


def _choose_whole_batch_budget(context: ModelContext, block: Block, expert_count: int, initializer: str) -> Budget:
    if initializer == "search":
        # The search leaves little to do. A fractal image is a set of pixels, with no distribution for steps to fit.
        is_fractal_image = context.config.data.name == PICTURE_DATA_NAME
        return Budget(batch_size=512, step_count=0 if is_fractal_image else 100, learning_rate=1e-4)

    if context.is_low_dimensional:
        # The batch is one transport problem. Splitting it would force mass across the gaps between clusters, and
        # leave experts in those gaps.
        if initializer == "random":
            return Budget(batch_size=512, step_count=1200, learning_rate=0.015)
        return Budget(batch_size=512, step_count=600 if expert_count > 32 else 1200, learning_rate=0.01)

    # About 64 points per expert, as a power of two so that the batch halves evenly into transport problems.
    batch_size = 2 ** min(12, max(9, round(math.log2(64 * expert_count))))
    if initializer == "random":
        return Budget(batch_size, step_count=1200, learning_rate=0.01, max_transport_size=256)
    # Experts that see the whole state drift towards the identity, which has no collage error and generates nothing.
    # They get a lower learning rate.
    sees_whole_state = block.get_autoregressive_coefficient() is None
    learning_rate = min(0.003, 0.03 / block.dim) if sees_whole_state else 0.005
    return Budget(batch_size, step_count=300, learning_rate=learning_rate, max_transport_size=256)
