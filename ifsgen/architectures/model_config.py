"""Resolving the `model` setting: its layers, and every option of each."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ifsgen.architectures.base import ModelContext
from ifsgen.architectures.building import STRUCTURE_TYPES, count_points_per_state
from ifsgen.architectures.options import MAX_LAYER_COUNT
from ifsgen.architectures.registry import (
    ARCHITECTURES,
    create_layer,
    get_architecture,
    get_option_names,
    resolve_layer,
)
from ifsgen.config import ComponentConfig, Config, validate_range, validate_type
from ifsgen.errors import IfsgenError
from ifsgen.systems import Shape


def resolve_model_config(config: Config, statistics: Shape) -> Config:
    """Return `config` with the model's layers and all their options spelled out.

    An option comes from the layer's own entry in `model.layers`, or else from `model.*`, which applies to each layer
    that has the option, or else from the layer's architecture.

    Args:
        config: The user's settings, or a config that is already resolved.
        statistics: The result of `compute_data_statistics`.

    Raises:
        IfsgenError: If a setting is out of range, or would have no effect.
    """
    name = config.model.name
    structure, shared_options = _split_model_settings(config.model)
    context = ModelContext(statistics, (get_architecture(name),), config)

    cascade_layers = _choose_cascade_layers(name, structure, shared_options, context)
    if cascade_layers is None and not get_architecture(name).get_default_layers(name):
        structure.pop("bare", None)  # the architecture has no other form
    layers = cascade_layers or [ComponentConfig(name=name)]
    context = replace(context, layers=tuple(get_architecture(layer.name) for layer in layers))

    given_names = set(shared_options)
    if cascade_layers is None and "ball" in structure:
        given_names.add("ball")
    known_names = set().union(*(get_option_names(layer.name, context) for layer in layers))
    description = f"the bare {name}" if structure.get("bare") else " + ".join(layer.name for layer in layers)
    ARCHITECTURES.reject_unknown_options(given_names, sorted(known_names), description)
    layers = [_apply_shared_options(layer, shared_options, context) for layer in layers]

    if _should_assign_labels(layers, structure, context):
        structure["labelled"] = True
    elif structure.get("labelled"):
        raise IfsgenError(
            "model.labelled=true does not suit these labels, this model or its recipe (see docs/labels.md); "
            "remove it, or with train.from_run keep that run's loss."
        )
    else:
        context = replace(context, statistics=statistics._replace(label_count=0))

    if cascade_layers is None:
        return replace(config, model=_fill_options(layers[0], context) | structure)
    return replace(config, model=ComponentConfig(name=name) | _resolve_cascade(layers, structure, context))


def _split_model_settings(model: ComponentConfig) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the validated settings of the whole model, and the options that are meant for its layers."""
    structure: dict[str, Any] = {"deterministic": False, "sample_branches": False}
    shared_options = {}
    for key, value in model.options.items():
        if key in STRUCTURE_TYPES:
            structure[key] = validate_type(STRUCTURE_TYPES[key], value, f"model.{key}")
        else:
            shared_options[key] = value
    if structure["sample_branches"] and not structure["deterministic"]:
        raise IfsgenError("model.sample_branches applies only with model.deterministic=true; add that or remove it.")
    return structure, shared_options


def _choose_cascade_layers(
    name: str, structure: dict[str, Any], shared_options: dict[str, Any], context: ModelContext
) -> list[ComponentConfig] | None:
    """Return the layers that `model=name` stands for, or None if it is one block.

    For an architecture that has both forms, this records the choice in `structure["bare"]`.
    """
    architecture = get_architecture(name)
    default_names = architecture.get_default_layers(name)
    if not architecture.is_layer and structure.pop("bare", False):
        raise IfsgenError(f"model.bare does nothing for model={name}; list its blocks in model.layers.")

    if "layers" in structure:
        layers = structure["layers"]
        if not all("name" in layer and get_architecture(layer.name).is_layer for layer in layers):
            raise IfsgenError("each of model.layers must name one block, as in [mixing,moe] or [{name:moe,experts:8}].")
        if architecture.is_layer and [layer.name for layer in layers] != default_names:
            raise IfsgenError(f"model.layers does nothing for model={name}; remove it, or use model=cascade.")
        validate_range("the number of model.layers", len(layers), 1, MAX_LAYER_COUNT)
        return layers

    if default_names is None:
        return None
    if architecture.is_layer:
        # An option that only the bare block has selects that block. So does the mean step, which noise would blur.
        layer_option_names = (get_option_names(layer_name, context) for layer_name in default_names)
        bare_only_names = get_option_names(name, context).difference(*layer_option_names)
        implies_bare = structure["deterministic"] or not bare_only_names.isdisjoint(shared_options)
        if structure.setdefault("bare", implies_bare):
            return None
    return [ComponentConfig(name=layer_name) for layer_name in default_names]


def _apply_shared_options(
    layer: ComponentConfig, shared_options: dict[str, Any], context: ModelContext
) -> ComponentConfig:
    option_names = get_option_names(layer.name, context)
    ARCHITECTURES.reject_unknown_options(layer.options, sorted(option_names), f"a {layer.name} layer")
    applicable_options = {key: value for key, value in shared_options.items() if key in option_names}
    return ComponentConfig(name=layer.name) | applicable_options | layer


def _fill_options(layer: ComponentConfig, context: ModelContext) -> ComponentConfig:
    return resolve_layer(layer, get_architecture(layer.name).get_default_options(context))


def _should_assign_labels(layers: Sequence[ComponentConfig], structure: dict[str, Any], context: ModelContext) -> bool:
    """Return whether each mixture component of the last layer should serve one label of the data."""
    label_count = context.statistics.label_count
    if not label_count or not structure.get("labelled", True) or structure["deterministic"]:
        return False

    # The draw of the component must ignore the state, and a state must be a single point.
    if not (context.starts_with_noise and context.layers[-1].supports_labels):
        return False
    if any(architecture.splits_into_tokens for architecture in context.layers):
        return False
    component_count = create_layer(_fill_options(layers[-1], context)).component_count
    if component_count is None or component_count < label_count:
        return False

    # The initializer and the objective must both keep the labels apart.
    initializer = context.config.train.start.name
    continues_labeled_run = initializer == "run" and structure.get("labelled", False)
    initializer_uses_labels = initializer in ("auto", "moments", "distilled") or continues_labeled_run
    return initializer_uses_labels and context.config.loss.name in ("debiased", "experts", "batches")


def _resolve_cascade(
    layers: Sequence[ComponentConfig], structure: dict[str, Any], point_context: ModelContext
) -> dict[str, Any]:
    """Return `structure` with the resolved layers, and with the output ball if Gaussian noise needs one.

    The layers decide how many points a state holds, and their defaults depend on the size of a state. So they are
    resolved twice: for a single point, and then for a whole state.
    """
    point_layers = [create_layer(_fill_options(layer, point_context)) for layer in layers]
    points_per_state = count_points_per_state(point_layers)
    point_statistics = point_context.statistics
    state_statistics = point_statistics._replace(
        dim=points_per_state * point_statistics.dim,
        radius=points_per_state**0.5 * point_statistics.radius,
        max_norm=points_per_state**0.5 * point_statistics.max_norm,
    )
    state_context = replace(point_context, statistics=state_statistics)

    if any(layer.adds_gaussian_noise for layer in point_layers) and not structure["deterministic"]:
        # The constant of a noise certificate is proportional to this radius, so the ball only just holds the data.
        # An independent mixture has a Lipschitz certificate too, and can afford a ball that never clips a sample.
        margin = 2 if point_context.is_noise_then_mixture else 1.05
        structure = {"ball": round(margin * state_statistics.max_norm + 0.5, 1)} | structure
        state_context = replace(state_context, output_radius=structure["ball"])

    resolved_layers = [
        _fill_options(layer, point_context if architecture.splits_into_tokens else state_context)
        for layer, architecture in zip(layers, point_context.layers, strict=True)
    ]
    return structure | {"layers": resolved_layers}
