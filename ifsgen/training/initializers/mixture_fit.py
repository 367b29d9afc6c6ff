"""The statistics for initializing a block's last layer as a Gaussian mixture: its inputs, and its target clusters."""

import torch
from torch import Tensor

from ifsgen.systems import get_component_labels, sample_last_layer_inputs
from ifsgen.systems.block import evaluation_mode
from ifsgen.training.clustering import (
    MAX_FIT_ROW_COUNT,
    allocate_components_to_labels,
    assign_within_labels,
    cluster_rows,
)
from ifsgen.training.initializers.base import scale_time_limit
from ifsgen.training.smoothing import SmoothedClusters, smooth_clusters
from ifsgen.training.task import Task

# A smaller data set is repeated to about this many rows, which averages out the noise of the earlier layers.
REPEATED_ROW_COUNT = 2**16


def sample_mixture_inputs(task: Task, generator: torch.Generator) -> Tensor:
    """Sample many inputs of the block's last layer in a step from the data, of shape `(sample_count, dim)`."""
    repeat_count = max(1, REPEATED_ROW_COUNT // len(task.data))
    with evaluation_mode(task.block):
        return sample_last_layer_inputs(task.block, task.data[:MAX_FIT_ROW_COUNT].repeat(repeat_count, 1), generator)


def cluster_data(
    task: Task, cluster_count: int, generator: torch.Generator, seconds: float | None
) -> tuple[Tensor, SmoothedClusters]:
    """Cluster and smooth `task.data` on the CPU.

    If `task.labels` is set, each cluster contains rows of a single label, and this function stores the clusters' labels
    in the block's `component_labels`.

    Args:
        task: The block and the data.
        cluster_count: The number of clusters.
        generator: A CPU generator.
        seconds: The time limit for the clustering iterations, if there is one.

    Returns:
        The cluster index of each row, of shape `(row_count,)`, and the smoothed clusters.
    """
    data = task.data.cpu()

    def cluster_label_rows(row_indices: Tensor, component_indices: Tensor) -> Tensor:
        label_seconds = scale_time_limit(seconds, len(component_indices) / cluster_count)
        return cluster_rows(data[row_indices], len(component_indices), generator, label_seconds)

    component_labels = get_component_labels(task.block)
    if task.labels is None or component_labels is None:
        assignments = cluster_rows(data, cluster_count, generator, seconds)
    else:
        row_labels = task.labels.cpu()
        component_labels.copy_(allocate_components_to_labels(row_labels, cluster_count))
        assignments = assign_within_labels(row_labels, component_labels.cpu(), cluster_label_rows)
    return assignments, smooth_clusters(data, assignments, cluster_count)
