"""Conversion between the fitted models of a table's columns and the flat arrays of `space.safetensors`.

The key of an array is its dotted path from the column's index, such as `3.margin.atoms`.
"""

from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from typing import Any

import numpy as np

from ifsgen.latent.table.conditionals import Conditional
from ifsgen.latent.table.ipf_correction import IpfCorrection
from ifsgen.latent.table.leaf_cdfs import LeafCdfs
from ifsgen.latent.table.marginals import Marginal
from ifsgen.latent.table.trees import Tree
from ifsgen.latent.table.trends import Trend

# The stored name of every field. These names are part of the run format, and must not change when a field is renamed.
STORED_NAMES: dict[type, dict[str, str]] = {
    Conditional: {
        "marginal": "margin",
        "parent_indices": "parents",
        "parent_inequalities": "sides",
        "level_ranks": "orders",
        "leaf_bounds": "reaches",
        "trend": "trend",
        "tree": "tree",
        "leaf_cdfs": "laws",
        "correction": "tilt",
    },
    Marginal: {
        "atoms": "atoms",
        "grid": "grid",
        "knots": "knots",
        "cdf_values": "shares",
        "gaps": "gaps",
        "quantiles": "marks",
        "quantile_scores": "scores",
    },
    Trend: {
        "scales": "scales",
        "intercept": "level",
        "slopes": "slopes",
        "centers": "centres",
        "outcome_effects": "effects",
        "residual_knots": "knots",
        "residual_cdf_values": "shares",
    },
    Tree: {"split_features": "feature", "thresholds": "threshold", "children": "children"},
    LeafCdfs: {"knots": "places", "cdf_values": "chances", "axis_length": "width"},
    IpfCorrection: {"leaf_probabilities": "shares", "selected_parents": "parents", "factors": "factors"},
}

# The fields that hold another model and not an array, and those of them that may be None.
NESTED_MODEL_CLASSES: dict[str, type] = {
    "marginal": Marginal,
    "trend": Trend,
    "tree": Tree,
    "leaf_cdfs": LeafCdfs,
    "correction": IpfCorrection,
}
OPTIONAL_FIELDS = ("trend", "correction")


def flatten_model(model: Any, prefix: str) -> dict[str, np.ndarray]:
    """Return the arrays of `model` and of its nested models, under keys that start with `prefix`."""
    arrays: dict[str, np.ndarray] = {}
    for field in fields(model):
        key = f"{prefix}.{STORED_NAMES[type(model)][field.name]}"
        value = getattr(model, field.name)
        if is_dataclass(value):
            arrays |= flatten_model(value, key)
        elif value is not None:
            arrays[key] = value
    return arrays


def unflatten_model[T](model_class: type[T], arrays: Mapping[str, np.ndarray], prefix: str) -> T:
    """Rebuild the instance of `model_class` that `flatten_model` stored in `arrays` under `prefix`."""
    values: dict[str, Any] = {}
    for field_name, stored_name in STORED_NAMES[model_class].items():
        key = f"{prefix}.{stored_name}"
        if field_name not in NESTED_MODEL_CLASSES:
            values[field_name] = arrays[key]
        elif field_name in OPTIONAL_FIELDS and not _has_model(NESTED_MODEL_CLASSES[field_name], arrays, key):
            values[field_name] = None
        else:
            values[field_name] = unflatten_model(NESTED_MODEL_CLASSES[field_name], arrays, key)
    return model_class(**values)


def _has_model(model_class: type, arrays: Mapping[str, np.ndarray], prefix: str) -> bool:
    return any(f"{prefix}.{stored_name}" in arrays for stored_name in STORED_NAMES[model_class].values())
