"""The initializer `train.start=distilled`, which trains a deep network to imitate a Gaussian mixture."""

import math
import time
from typing import Annotated

import torch
from torch import Tensor

from ifsgen.errors import IfsgenError
from ifsgen.runtime.optimizer import Optimizer
from ifsgen.runtime.registry import Range
from ifsgen.systems import ResidualNetwork, get_last_layer, sample_last_layer_inputs
from ifsgen.systems.selectors import sample_uniform, select_categorical
from ifsgen.training.initializers.base import Start, scale_time_limit
from ifsgen.training.initializers.mixture_fit import cluster_data, sample_mixture_inputs
from ifsgen.training.moments import MIN_VARIANCE, compute_matrix_power, compute_moments
from ifsgen.training.schedules import TrapezoidSchedule
from ifsgen.training.task import Task

# The fraction of the initializer's time limit that clustering may use.
CLUSTERING_TIME_FRACTION = 0.5

# A regression batch has about this many inputs, in groups that share one sampled component. Gathering a component's
# `(dim, dim)` matrix is expensive, so the group size grows with the dimension.
BATCH_SIZE = 512
MIN_GROUP_SIZE = 4
DIM_TO_GROUP_SIZE_RATIO = 8
MIN_GROUP_COUNT = 16


class Distillation(Start):
    """An initializer that clusters the data, and regresses a `ResidualNetwork` on one linear map per cluster.

    The map of a cluster transforms the covariance of the network's input into that of the cluster, so for Gaussian
    inputs the regression target is a Gaussian mixture. Regression gradients are far less noisy than transport
    gradients, so these steps make much faster progress than training steps.

    Args:
        task: The block and the data.
        steps: The number of regression steps.
        rate: Their peak learning rate.

    Raises:
        IfsgenError: If the last layer is not a `ResidualNetwork` on single points.
    """

    def __init__(
        self,
        task: Task,
        *,
        steps: Annotated[int, Range(0, 10**9)] = 100,
        rate: Annotated[float, Range(1e-12, 1e9)] = 0.006,
    ) -> None:
        super().__init__(task)
        network = get_last_layer(task.block)
        if not isinstance(network, ResidualNetwork) or task.contexts.points_per_state > 1:
            raise IfsgenError(
                "train.start=distilled needs a deep ResNet or Transformer; change train.start or the model."
            )
        self.network = network
        self.step_count = steps
        self.learning_rate = rate

    def apply(self, seconds: float | None) -> None:
        start_time = time.perf_counter()
        task = self.task
        generator = task.create_generator("start")
        cpu_generator = torch.Generator().manual_seed(generator.initial_seed())
        input_moments = compute_moments(sample_mixture_inputs(task, generator)).to_cpu()

        clustering_seconds = scale_time_limit(seconds, CLUSTERING_TIME_FRACTION)
        assignments, clusters = cluster_data(task, self.network.component_count, cpu_generator, clustering_seconds)
        task.cluster_assignments = assignments.to(task.data.device)

        # The network adds each component's mean and multiplies by its scale. The regression fits the *standardized*
        # output, from before those two operations, so the target maps are divided by the scales.
        means, covariances = clusters.compute_moments()
        scales = covariances.diagonal(dim1=1, dim2=2).mean(1, keepdim=True).clamp(min=MIN_VARIANCE).sqrt()
        whitening = compute_matrix_power(input_moments.covariance, -0.5)
        target_maps = whitening @ compute_matrix_power(covariances, 0.5) / scales[:, :, None]

        # The skip connection is the mean of the target maps, so the layers have to learn only the differences.
        weights = clusters.sizes.double()
        mean_map = (weights[:, None, None] * target_maps).sum(0) / weights.sum()
        self.network.initialize_components(weights, means[:, 0], scales, skip=mean_map)

        remaining_seconds = math.inf if seconds is None else seconds - (time.perf_counter() - start_time)
        if remaining_seconds > 0:
            self._regress_on_target_maps(
                target_maps.to(task.data), input_moments.mean.to(task.data), generator, remaining_seconds
            )

    def _regress_on_target_maps(
        self, target_maps: Tensor, input_mean: Tensor, generator: torch.Generator, seconds: float
    ) -> None:
        """Fit the standardized output of component `k` to `(x − input_mean) @ target_maps[k]`, by least squares."""
        task = self.task
        network = self.network
        optimizer = Optimizer(network.parameters(), muon=True)
        schedule = TrapezoidSchedule()
        group_size = max(MIN_GROUP_SIZE, task.block.dim // DIM_TO_GROUP_SIZE_RATIO)
        group_count = max(MIN_GROUP_COUNT, BATCH_SIZE // group_size)

        start_time = time.perf_counter()
        for step in range(self.step_count):
            progress = max(step / self.step_count, (time.perf_counter() - start_time) / seconds)
            if progress >= 1:
                break

            group_components, _ = select_categorical(network.log_probs, sample_uniform(generator, group_count))
            with torch.no_grad():
                inputs = sample_last_layer_inputs(task.block, task.draw(generator, group_count * group_size), generator)
            centered_groups = (inputs - input_mean).unflatten(0, (group_count, group_size))
            targets = (centered_groups @ target_maps.index_select(0, group_components)).flatten(0, 1)

            with torch.enable_grad():
                component_indices = group_components[:, None].expand(-1, group_size).flatten()
                layer_noise = network.sample_layer_noise(len(inputs), generator)
                outputs = network.step_standardized(inputs, component_indices, layer_noise).state
                (outputs - targets).square().mean().backward()
            optimizer.step(self.learning_rate * schedule(step, progress))
