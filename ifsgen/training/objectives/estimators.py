"""Routines for the minibatch energy distance: splitting large batches, and choosing the entropic regularization ε.

For two independent batches `y`, `y′` of the model and two batches `z`, `z′` of the data, the distance is

    W(y, z) − W(y, y′)/2 − W(z, z′)/2,

where `W` is the entropic transport cost. If all four have the same distribution, the distance and its gradient have
zero mean at any batch size. `ifsgen.transport.compute_energy_gradient` evaluates both.
"""

from typing import Annotated

import torch
from torch import Tensor
from torch.nn import functional as F

from ifsgen.runtime.registry import Range
from ifsgen.transport import TransportGradient, compute_energy_gradient

# The types of the options `loss.epsilon` and `loss.iterations`.
Epsilon = Annotated[float | None, Range(1e-9, 1e9)]
IterationCount = Annotated[int, Range(1, 10**4)]

# The loss value is computed once in this many steps, because it needs one more transport plan than the gradient.
LOSS_INTERVAL = 4

# The default ε is this fraction of the median difference between a point's squared distances to its neighbors of
# these two ranks. Each point is then transported to a few neighbors.
EPSILON_FRACTION = 0.4
NEAR_NEIGHBOR_RANK = 2
FAR_NEIGHBOR_RANK = 8
# Smaller differences come from duplicate rows, and are ignored.
MIN_SQUARED_DISTANCE_DIFFERENCE = 1e-12
# The floor on ε per dimension. On a fractal, neighbors are so close that transport would otherwise move no mass.
MIN_EPSILON_PER_DIMENSION = 0.002

# The direction of a split is estimated from about this many points of each batch, in this many iterations.
SPLIT_SAMPLE_SIZE = 64
SPLIT_ITERATION_COUNT = 3
# The points' projections are normalized to a unit vector and multiplied by this, so that `tanh` acts as a soft sign.
SPLIT_TANH_GAIN = 16


def compute_grouped_gradient(
    outputs: Tensor,
    targets: Tensor,
    max_group_size: int,
    epsilon: float,
    iteration_count: int,
    generator: torch.Generator,
    compute_loss: bool = True,
) -> TransportGradient:
    """Split the batches into spatial groups, and compute the gradient of the energy distance within each group.

    The cost is linear in the batch size, instead of quadratic. Neighboring points are mostly in the same group.

    Args:
        outputs: Two batches of the model, of shape `(2, batch_size, dim)`.
        targets: Two batches of the data, of the same shape.
        max_group_size: The batches are halved until they have at most this many points, or an odd number.
        epsilon: The entropic regularization.
        iteration_count: The number of Sinkhorn iterations.
        generator: The source of the initial split directions.
        compute_loss: Whether to compute the loss value as well.

    Returns:
        The `gradient`, of shape `(2 · batch_size, dim)`, and the `potential`, of shape `(2 · batch_size,)`, both in
        the order of `outputs.flatten(0, 1)`; and the `loss` of each group, or None.
    """
    groups, output_indices = _split_into_groups(torch.cat([outputs.detach(), targets]), max_group_size, generator)

    # Costs are computed as differences of squares, which float32 resolves best near the origin.
    groups -= groups[:2].mean((0, 2), keepdim=True)
    gradient, potential, loss = compute_energy_gradient(groups[:2], groups[2:], epsilon, iteration_count, compute_loss)

    positions = torch.arange(len(output_indices), device=outputs.device)
    inverse_permutation = torch.empty_like(output_indices).scatter_(0, output_indices, positions)
    return TransportGradient(
        gradient.view(-1, outputs.shape[2]).index_select(0, inverse_permutation),
        potential.flatten().index_select(0, inverse_permutation),
        loss,
    )


def compute_group_size(batch_size: int, max_group_size: int) -> int:
    """Return the number of points per group in `compute_grouped_gradient`."""
    group_size = batch_size
    while group_size > max_group_size and group_size % 2 == 0:
        group_size //= 2
    return group_size


def estimate_epsilon(queries: Tensor, references: Tensor) -> float:
    """Choose the entropic regularization ε from the distances between two independent samples of the data.

    Args:
        queries: Of shape `(..., query_count, dim)`.
        references: The candidate neighbors, of shape `(..., reference_count, dim)`.
    """
    reference_count, dim = references.shape[-2:]
    squared_distances = torch.cdist(queries.double(), references.double()).square()
    nearest = squared_distances.topk(min(FAR_NEIGHBOR_RANK, reference_count), largest=False).values

    near_index = min(NEAR_NEIGHBOR_RANK, reference_count - 1) - 1
    differences = (nearest[..., -1] - nearest[..., near_index]).flatten()
    # The median is NaN if all rows are duplicates. The scale of whitened data, 1, is used then.
    median_difference = float(differences[differences > MIN_SQUARED_DISTANCE_DIFFERENCE].median().nan_to_num(1.0))
    return max(EPSILON_FRACTION * median_difference, MIN_EPSILON_PER_DIMENSION * dim)


def combine_gradient_and_value(surrogate: Tensor, value: Tensor) -> Tensor:
    """Return a scalar that equals `value` and has the gradient of `surrogate`."""
    return surrogate - surrogate.detach() + value


def _split_into_groups(batches: Tensor, max_group_size: int, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """Halve the four `batches`, of shape `(4, batch_size, dim)`, repeatedly at their medians.

    The four batches share each split direction, and each is split at its own median. This treats the model and the
    data symmetrically, so the gradient still has zero mean when the model matches the data.

    Returns:
        The groups, of shape `(4, group_count, group_size, dim)`, and for each point of `groups[:2]` its index in
        `batches[:2].flatten(0, 1)`, of shape `(2 · batch_size,)`.
    """
    _, batch_size, dim = batches.shape
    groups = batches[:, None]
    output_indices = torch.arange(2 * batch_size, device=batches.device).view(2, 1, batch_size)

    final_group_size = compute_group_size(batch_size, max_group_size)
    while (group_size := groups.shape[2]) > final_group_size:
        directions = _estimate_split_directions(groups, generator)
        sort_order = (directions @ groups.mT)[:, :, 0].argsort(dim=2)
        output_indices = output_indices.gather(2, sort_order[:2]).view(2, -1, group_size // 2)

        group_starts = torch.arange(0, 4 * batch_size, group_size, device=batches.device).view(4, -1, 1)
        flat_order = (sort_order + group_starts).flatten()
        groups = groups.view(-1, dim).index_select(0, flat_order).view(4, -1, group_size // 2, dim)
    return groups, output_indices.flatten()


def _estimate_split_directions(groups: Tensor, generator: torch.Generator) -> Tensor:
    """Find for each group a unit vector along which its points separate into two clusters.

    This is a soft 2-means iteration from a random direction: each iteration replaces the direction by the sum of the
    centered points, weighted by the soft sign of their projections.

    Returns:
        The directions, of shape `(group_count, 1, dim)`.
    """
    _, group_count, group_size, dim = groups.shape
    stride = max(1, group_size // SPLIT_SAMPLE_SIZE)
    points = groups[:, :, ::stride].transpose(0, 1).flatten(1, 2)
    points = points - points.mean(1, keepdim=True)

    directions = torch.randn(group_count, 1, dim, generator=generator, device=groups.device)
    for _ in range(SPLIT_ITERATION_COUNT):
        soft_signs = F.normalize(directions @ points.mT, dim=2).mul_(SPLIT_TANH_GAIN).tanh_()
        directions = F.normalize(soft_signs @ points, dim=2)
    return directions
