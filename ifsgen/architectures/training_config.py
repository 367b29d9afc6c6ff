"""Resolving the settings of training, from the recipe of the model's last layer and the user's overrides."""

from dataclasses import replace
from typing import Any

from ifsgen.architectures.base import SINKHORN_BATCH_SIZE, Budget, ModelContext, Recipe
from ifsgen.architectures.building import get_layer_configs
from ifsgen.architectures.registry import get_architecture
from ifsgen.config import ComponentConfig, Config
from ifsgen.systems import Block, Shape
from ifsgen.training import INITIALIZERS, OBJECTIVES, SCHEDULES

MAX_SINKHORN_STEP_COUNT = 500
# The fraction of the budget over which the entropic regularization falls, after a random initialization.
ANNEALING_FRACTION = 0.3
# Without a certificate, a small collage error on the data says little about the attractor. So this fraction of each
# batch's inputs comes from running chains.
UNCERTIFIED_POOL_FRACTION = 0.75
# The steps between evaluations of the contraction constant, for a model whose projection only lowers the
# autoregressive coefficient. That does not undo any training, so it can wait.
NOISE_PROJECTION_INTERVAL = 250


def resolve_training_config(config: Config, block: Block, statistics: Shape) -> Config:
    """Return `config` with the initializer, objective, schedule and budget spelled out.

    Args:
        config: The result of `resolve_model_config`.
        block: The trained part of the model, `build_block(config.model, dim).get_core()`.
        statistics: The result of `compute_data_statistics`.
    """
    layers = tuple(get_architecture(layer.name) for layer in get_layer_configs(config.model))
    context = ModelContext(statistics, layers, config)
    recipe = layers[-1].get_recipe(context, block)
    train = config.train

    initializer = train.start | {"name": context.choose_initializer(recipe.initializer)}
    initializer = INITIALIZERS.resolve_options(initializer, recipe.initializer_options)

    objective = config.loss | {"name": context.choose_objective(recipe.objective)}
    budget = _adjust_budget(recipe.budget, objective.name, points_per_state=block.dim // statistics.dim)
    is_annealed = initializer.name == "random" and recipe.anneals_from_random_weights
    objective_options = {"block": budget.max_transport_size, "annealing": ANNEALING_FRACTION if is_annealed else 0}
    objective = OBJECTIVES.resolve_options(objective, objective_options)

    schedule = train.schedule
    if schedule.name == "auto":
        schedule = ComponentConfig(schedule, name=recipe.schedule)

    is_certifiable = block.get_uncertifiable_reason(config.contraction.target) is None
    # Training runs for all of `train.seconds`, except after the search for affine maps, which leaves little to do.
    has_step_limit = train.seconds is None or initializer.name == "search"
    defaults: dict[str, Any] = {
        "steps": budget.step_count if has_step_limit else None,
        "optimiser": recipe.optimizer,
        "batch": budget.batch_size,
        "rate": budget.learning_rate,
        "pool": 0.0 if is_certifiable else UNCERTIFIED_POOL_FRACTION,
        "calibrate": _should_calibrate(context, block, recipe, objective.name),
    }
    missing_settings = {key: value for key, value in defaults.items() if getattr(train, key) is None}
    train = replace(train, start=initializer, schedule=SCHEDULES.resolve_options(schedule), **missing_settings)

    interval = config.contraction.every or _choose_contraction_interval(config, block, is_certifiable)
    return replace(config, train=train, loss=objective, contraction=replace(config.contraction, every=interval))


def _adjust_budget(budget: Budget, objective: str, points_per_state: int) -> Budget:
    """Apply the limits that come from states of several points, and from the cost of `loss=sinkhorn`."""
    if points_per_state > 1:
        budget = Budget(batch_size=max(32, 1024 // points_per_state), step_count=600, learning_rate=0.005)
    if objective == "sinkhorn":
        budget = budget._replace(
            batch_size=min(SINKHORN_BATCH_SIZE, budget.batch_size),
            step_count=min(MAX_SINKHORN_STEP_COUNT, budget.step_count),
        )
    return budget


def _should_calibrate(context: ModelContext, block: Block, recipe: Recipe, objective: str) -> bool:
    """Return whether training should end by matching the samples' mean and covariance to the data's.

    That would blur fine low-dimensional structure, and would hide what the paper's own blocks and loss do.
    """
    if context.config.model["deterministic"]:
        return False
    if objective == "experts":
        return True
    can_match_variance = recipe.preserves_variance or bool(block.get_noise_certificates())
    return objective == "batches" and not context.is_low_dimensional and can_match_variance


def _choose_contraction_interval(config: Config, block: Block, is_certifiable: bool) -> int:
    """Return the number of steps between evaluations of the contraction constant."""
    if not is_certifiable:
        return 1  # the estimate that replaces the constant is cheap
    if config.contraction.mode == "project" and block.get_autoregressive_coefficient() is not None:
        return NOISE_PROJECTION_INTERVAL
    evaluation_cost = sum(weight.numel() for weight in block.parameters()) * block.dim
    return max(4, min(25, evaluation_cost // 50_000))
