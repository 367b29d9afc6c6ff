"""From a resolved `model` setting to its block."""

import math
from collections.abc import Sequence

from ifsgen.architectures.base import Architecture
from ifsgen.architectures.options import MAX_LAYER_COUNT, require_weight_memory, to_optional_radius
from ifsgen.architectures.registry import create_layer
from ifsgen.config import ComponentConfig, validate_range
from ifsgen.errors import IfsgenError
from ifsgen.systems import Block, Cascade, Deterministic, PrincipalSubspaceBlock, count_components

# The `model.*` settings that describe the model as a whole, with their types. All others are options of its layers.
STRUCTURE_TYPES = {
    "layers": list[ComponentConfig],
    "ball": float,
    "bare": bool,
    "deterministic": bool,
    "sample_branches": bool,
    "leading": int,
    "rank": int,
    "labelled": bool,
}
# The number of trailing coordinates that the factor model correlates. The shapes of saved weights depend on it.
FACTOR_MODEL_SPAN = 480


def get_layer_configs(model: ComponentConfig) -> list[ComponentConfig]:
    """Return the name and options of each layer of a resolved `model`. A model without `layers` is its own layer."""
    if "layers" in model:
        return [ComponentConfig.from_value(layer) for layer in model["layers"]]
    return [ComponentConfig({key: value for key, value in model.items() if key not in STRUCTURE_TYPES})]


def count_points_per_state(layers: Sequence[Architecture]) -> int:
    """Return how many data points a state holds. If one layer needs several, every layer acts on all of them."""
    counts = {layer.points_per_state for layer in layers if layer.points_per_state is not None}
    if len(counts) > 1:
        raise IfsgenError(f"the layers need states of {sorted(counts)} points; give them the same model.tokens.")
    return max(counts, default=1)


def build_block(model: ComponentConfig, dim: int) -> Block:
    """Build the block of a resolved `model` setting. Weights are drawn from torch's default generator.

    The setting may come from a stored run, so it is validated again.

    Args:
        model: The result of `resolve_model_config`.
        dim: The dimension of the latents.
    """
    leading_dim = model.get("leading", dim)
    rank = model.get("rank", 0)
    output_radius = model.get("ball", math.inf)
    layer_configs = get_layer_configs(model)
    validate_range("model.leading", leading_dim, 1, dim)
    validate_range("model.rank", rank, 0, FACTOR_MODEL_SPAN)
    validate_range("model.ball", output_radius, 1e-3, math.inf)
    validate_range("the number of model.layers", len(layer_configs), 1, MAX_LAYER_COUNT)

    layers = [create_layer(layer) for layer in layer_configs]
    points_per_state = count_points_per_state(layers)
    if leading_dim < dim and points_per_state > 1:
        raise IfsgenError(
            f"model.context=points needs whole latents, but model.leading={leading_dim}; "
            f"use model.context=pieces, or model.leading={dim}."
        )

    is_deterministic = model.get("deterministic", False)
    samples_branches = model.get("sample_branches", False)
    blocks = [layer.build(leading_dim * points_per_state) for layer in layers]
    if is_deterministic:
        blocks = [Deterministic(block, samples_branches) for block in blocks]
    block = blocks[0]
    if "layers" in model:
        block = Cascade(blocks, to_optional_radius(output_radius), model.get("labelled", False))
    if leading_dim == dim:
        return block

    # The factor model is fitted in closed form, so each of its weights takes half the memory of a trained one.
    weights_per_component = (leading_dim + rank) * min(FACTOR_MODEL_SPAN, dim) + 2 * dim
    require_weight_memory(count_components(block) * weights_per_component // 2)
    return PrincipalSubspaceBlock(block, dim, rank, FACTOR_MODEL_SPAN, noisy=samples_branches or not is_deterministic)
