"""Conversion of what older versions wrote in run directories. The files stay unchanged, and are converted when read.

Some settings and keys were added or removed within format 2, so most conversions test for a key and not for a format
number. They return current data unchanged.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from ifsgen.config import ComponentConfig, Config

if TYPE_CHECKING:
    from torch import Tensor  # `storage` imports this module, and must load without torch.

# In format 1 these model names meant the block alone, which is `model.bare=true` in format 2.
FORMAT_1_BARE_MODELS = ("resnet", "resnet_softplus", "transformer", "gated_moe")
# Up to this format every run stored its rows, which is `data.store=true`.
LAST_FORMAT_WITH_ROWS = 2
# Older runs store `data.missing: error` for these sources, which do not accept that setting.
SOURCES_WITHOUT_MISSING_SETTING = ("digits", "moons", "fractal", "picture", "mnist", "fashion_mnist", "cifar10")


def migrate_config(settings: dict[str, Any], run_format: int) -> dict[str, Any]:
    """Convert the contents of `config.yaml`, without its `format` key, to the current settings."""
    settings = dict(settings)
    if run_format == 1 and settings["model"]["name"] in FORMAT_1_BARE_MODELS:
        settings["model"] = settings["model"] | {"bare": True}

    # `train.widening` was removed. It affected only training, so a stored model does not depend on it.
    settings["train"] = {key: value for key, value in dict(settings.get("train", {})).items() if key != "widening"}

    data = dict(settings.get("data", {}))
    if data.get("missing") == "error" and data.get("name") in SOURCES_WITHOUT_MISSING_SETTING:
        data["missing"] = None
    if run_format <= LAST_FORMAT_WITH_ROWS:
        data["store"] = True
    return settings | {"data": data}


def migrate_space_config(config: Config, row_shape: Sequence[int]) -> Config:
    """Complete the settings of a fitted space that older runs did not store.

    Format 1 named no space: images had an autoencoder, and all other data were points. Autoencoders had no residual
    blocks and no refiner before `autoencoder.depth` and `autoencoder.sharpen` existed.
    """
    if config.space.name == "auto":
        config = replace(config, space=ComponentConfig(name="autoencoder" if len(row_shape) == 3 else "points"))
    if config.space.name != "autoencoder":
        return config
    autoencoder = config.autoencoder
    autoencoder = replace(autoencoder, depth=autoencoder.depth or 0, sharpen=autoencoder.sharpen or 0)
    return replace(config, autoencoder=autoencoder)


def migrate_space_tensors(tensors: dict[str, "Tensor"], space_name: str) -> dict[str, "Tensor"]:
    """Convert the contents of `space.safetensors`. Older runs of points stored no column's sign or decimals."""
    import torch

    if space_name != "points":
        return tensors
    no_columns = torch.empty(0, dtype=torch.int64)
    return {"signs": no_columns, "decimals": no_columns} | tensors


def migrate_data_metadata(metadata: dict[str, Any]) -> dict[str, Any]:
    """Convert the contents of `data.json`.

    Older runs have no `picture` flag, no count of `merged_duplicates`, and column names without a `schema`.
    """
    metadata = {"schema": None, "picture": False, "merged_duplicates": None} | metadata
    if not metadata["schema"] and metadata["columns"]:
        metadata["schema"] = {"columns": list(map(_describe_numeric_column, metadata["columns"])), "is_frame": False}
    return metadata


def _describe_numeric_column(name: str) -> dict[str, Any]:
    """Return the stored form of an unrounded float64 column."""
    return {
        "name": name,
        "kind": "number",
        "dtype": "float64",
        "label": None,
        "levels": [],
        "ordered": False,
        "decimals": None,
        "padded": False,
        "form": None,
        "unit": "",
    }


def migrate_source_record(record: dict[str, Any]) -> dict[str, Any]:
    """Convert the contents of `source.json`. Older runs split the data without keeping duplicate rows together."""
    return {"copies_together": False} | record


def migrate_bound_report(report: dict[str, Any]) -> dict[str, Any]:
    """Convert the contents of `bound.json`. Older reports have no kernel bound and no direct bound."""
    return {"kernel": None, "direct": None} | report


def migrate_format_1_checkpoint(tensors: dict[str, "Tensor"], loss_name: str) -> dict[str, "Tensor"]:
    """Convert the tensors of a format-1 checkpoint.

    Format 1 kept three buffers in the stage that belong to the objective in format 2. The `sinkhorn` objective has
    none of them.
    """
    objective_keys = ("epsilon", "members", "counts")
    stage_tensors = {key: tensor for key, tensor in tensors.items() if key not in objective_keys}
    if loss_name == "sinkhorn":
        return stage_tensors

    objective_tensors = {key: tensors[key] for key in objective_keys if key in tensors}
    if "members" in objective_tensors:
        objective_tensors |= _compute_cluster_buffers(tensors["members"], tensors["counts"])
    return stage_tensors | {f"objective.{key}": tensor for key, tensor in objective_tensors.items()}


def _compute_cluster_buffers(members: "Tensor", counts: "Tensor") -> dict[str, "Tensor"]:
    """Compute the moments of each expert's cluster, and zero smoothing noise, because format 1 smoothed no rows.

    Args:
        members: The rows of all clusters, concatenated, of shape `(row_count, dim)`.
        counts: The size of each cluster, of shape `(cluster_count, 1)`.
    """
    import torch

    row_count, dim = members.shape
    means = []
    covariances = []
    for rows in members.double().split(counts[:, 0].tolist()):
        mean = rows.sum(0, keepdim=True) / max(1, len(rows))
        means.append(mean)
        covariances.append((rows - mean).T @ (rows - mean) / max(1, len(rows)))
    return {
        "blur": members.new_zeros(row_count, 2 * dim),
        "into_frame": members.new_zeros(len(counts), 2 * dim, dim),
        "means": torch.stack(means),
        "covariances": torch.stack(covariances),
    }
