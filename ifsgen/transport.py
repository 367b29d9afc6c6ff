"""Optimal transport between point sets.

- `compute_exact_cost` solves the transport problem exactly. The bounds use it.
- `compute_energy_gradient` gives the default training signal, from the entropic plans of `run_sinkhorn`.
- `compute_sinkhorn_divergence` wraps geomloss, for `loss=sinkhorn`.
"""

import math
import warnings
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ifsgen.errors import IfsgenError
from ifsgen.runtime.devices import get_chunk_size

# Entries of the Gibbs kernel stay above 2⁻⁴⁰, so nothing underflows and no product is subnormal.
MIN_KERNEL_EXPONENT = -40.0
# Gibbs kernels with this many entries in total fit in the CPU cache.
MAX_CACHED_PAIR_COUNT = 2**19
# Above this dimension, distances are much faster by a matrix product, whose error is below 1e-7 of a point's norm.
MAX_DIRECT_DISTANCE_DIM = 64
# Within these limits, the assignment solver takes a third of the time of the network simplex.
MAX_ASSIGNMENT_SIZE = 1000
MIN_ASSIGNMENT_DIM = 8
# POT's result code for a solution that is optimal.
POT_OPTIMAL = 1


class EntropicPlan(NamedTuple):
    """What training needs from the entropic transport plans of a batch of problems.

    Attributes:
        barycenters: The mean of the targets to which each source is sent, of shape `(..., n, dim)`.
        potential: The dual potential at each source, minus that source's squared norm, of shape `(..., n)`.
        value: The dual objective, minus the mean squared norm of the sources, of shape `(...)`.
    """

    barycenters: Tensor
    potential: Tensor
    value: Tensor


class TransportGradient(NamedTuple):
    """The first variation of the minibatch energy distance at the model's points.

    Attributes:
        gradient: The gradient of `potential` at each point, of shape `(2, groups, n, dim)`.
        potential: The cost of adding mass at each point, with mean 0 in each group, of shape `(2, groups, n)`.
        loss: The energy distance of each group, of shape `(groups,)`, or None if it was not requested.
    """

    gradient: Tensor
    potential: Tensor
    loss: Tensor | None


def compute_exact_cost(x: np.ndarray, y: np.ndarray, order: int, max_iterations: int = 10**9) -> float:
    """Compute `W_q(x, y)^q` for `q = order` between two uniformly weighted point sets, exactly and in float64.

    Args:
        x: Points of shape `(n, dim)`.
        y: Points of shape `(m, dim)`.
        order: 1 or 2.
        max_iterations: The maximum number of pivots of the network simplex.

    Raises:
        IfsgenError: If the simplex stops before the optimum. Its value would be too small for a bound.
    """
    dim = x.shape[1]
    if dim == 1 and len(x) == len(y):  # on a line, the optimal plan pairs the points in sorted order
        return float(np.mean(np.abs(np.sort(x[:, 0]).astype(np.float64) - np.sort(y[:, 0])) ** order))

    import ot
    from scipy.optimize import linear_sum_assignment
    from scipy.spatial.distance import cdist

    if dim > MAX_DIRECT_DISTANCE_DIM:
        cost = torch.cdist(torch.tensor(x).double(), torch.tensor(y).double()).pow_(order).numpy()
    else:
        cost = cdist(x, y, "sqeuclidean" if order == 2 else "euclidean")

    if len(x) == len(y) <= MAX_ASSIGNMENT_SIZE and dim >= MIN_ASSIGNMENT_DIM:
        # Subtracting column and row minima preserves the optimal assignment, and speeds up the solver.
        reduced_cost = cost - cost.min(0)
        reduced_cost = reduced_cost - reduced_cost.min(1, keepdims=True)
        return float(cost[linear_sum_assignment(reduced_cost)].mean())

    cost_scale = cost.max() or 1.0  # the solver's tolerance is absolute
    value, log = ot.emd2(ot.unif(len(x)), ot.unif(len(y)), cost / cost_scale, numItermax=max_iterations, log=True)
    if log["result_code"] != POT_OPTIMAL:
        raise IfsgenError(f"exact transport of {len(x):,} points did not finish; decrease report.block.")
    return float(value * cost_scale)


@torch.no_grad()
def run_sinkhorn(sources: Tensor, targets: Tensor, epsilon: float, iterations: int) -> EntropicPlan:
    """Run Sinkhorn's algorithm for the cost `‖y − z‖²` on a batch of problems with uniform weights.

    The plan is `diag(u) K diag(v)` for the Gibbs kernel `K = exp(−‖y − z‖² / ε)`. The kernel is exponentiated once,
    after its row and column maxima are subtracted, and each iteration is then two matrix products.

    Args:
        sources: The points `y`, of shape `(batch_size, n, dim)`.
        targets: The points `z`, of shape `(batch_size, n, dim)`.
        epsilon: The entropic regularization `ε`, in units of the cost.
        iterations: The number of updates of `u` and `v`.
    """
    # The kernel is computed in base 2. The term ‖y‖² is constant in each row, so `u` absorbs it.
    log2_scale = math.log2(math.e) / epsilon
    target_norms = targets.square().sum(2)[:, None]
    log_kernel = torch.baddbmm(target_norms, sources, targets.mT, beta=-log2_scale, alpha=2 * log2_scale)
    row_max = log_kernel.amax(2, keepdim=True)
    column_max = log_kernel.sub_(row_max).amax(1, keepdim=True)
    kernel = log_kernel.sub_(column_max).clamp_(min=MIN_KERNEL_EXPONENT).exp2_()

    v = kernel.sum(1, keepdim=True).reciprocal_()
    for _ in range(iterations - 1):
        u = torch.bmm(v, kernel.mT).reciprocal_()
        v = torch.bmm(u, kernel).reciprocal_()
    u = torch.bmm(v, kernel.mT).reciprocal_().mT

    barycenters = torch.bmm(kernel.mul_(v), targets).mul_(u)
    potential = (u.log2() - row_max)[..., 0] / log2_scale
    mean_target_potential = (v.log2() - column_max).mean((1, 2)) / log2_scale
    return EntropicPlan(barycenters, potential, value=potential.mean(1) + mean_target_potential)


def compute_energy_gradient(
    samples: Tensor, data: Tensor, epsilon: float, iterations: int, compute_loss: bool = True
) -> TransportGradient:
    """Compute the gradient of the minibatch energy distance `W(y, z) − W(y, y′)/2 − W(z, z′)/2`.

    `W` is the entropic transport cost, and the distance is that of Salimans et al. (2018). If the samples and the data
    have the same distribution, the loss and the gradient both have mean zero, for any `n`, `epsilon` and `iterations`.

    Args:
        samples: Two independent batches `y` and `y′` from the model, of shape `(2, groups, n, dim)`.
        data: Two independent batches `z` and `z′` of data, of the same shape.
        epsilon: The entropic regularization.
        iterations: The number of Sinkhorn iterations.
        compute_loss: Whether to compute the loss too, which takes one more transport: that between `z` and `z′`.
    """
    samples = samples.detach()
    self_plan = _run_sinkhorn_in_chunks(samples, samples.flip(0), epsilon, iterations)
    cross_plan = _run_sinkhorn_in_chunks(samples, data, epsilon, iterations)

    loss = None
    if compute_loss:
        # `EntropicPlan.value` omits the mean squared norm of the sources, which is added back here.
        data_plan = _run_sinkhorn_in_chunks(data[0], data[1], epsilon, iterations)
        data_cost = data_plan.value + data[0].square().sum(2).mean(1)
        sample_terms = cross_plan.value - self_plan.value / 2 + samples.square().sum(3).mean(2) / 2
        loss = sample_terms.mean(0) - data_cost / 2

    potential = cross_plan.potential - self_plan.potential
    return TransportGradient(
        gradient=self_plan.barycenters.sub_(cross_plan.barycenters).mul_(2),
        potential=potential - potential.mean(2, keepdim=True),
        loss=loss,
    )


def compute_sinkhorn_divergence(samples: Tensor, data: Tensor, blur: float, weights: Tensor) -> Tensor:
    """Compute geomloss's Sinkhorn divergence for the cost `½‖y − z‖²`.

    geomloss does not iterate to convergence, so this is a training loss and never a term of a bound.

    Args:
        samples: The points `y`, of shape `(n, dim)`.
        data: The points `z`, of shape `(m, dim)`, with uniform weights.
        blur: geomloss's `blur`, the square root of the entropic regularization.
        weights: The weights of `samples`, of shape `(n,)`. They must sum to 1.

    Returns:
        A differentiable scalar, which is NaN if any point is not finite.
    """
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        from geomloss import SamplesLoss

    # geomloss fails on a diameter of 0, which a collapsed model has, and is silently wrong if it is too small.
    all_points = torch.cat([samples.detach(), data])
    diameter = max(float((all_points.amax(0) - all_points.amin(0)).norm()), 2 * blur)
    if not math.isfinite(diameter):
        return samples.sum() * math.nan

    with torch.set_grad_enabled(torch.is_grad_enabled()):  # geomloss leaves autograd enabled
        divergence = SamplesLoss("sinkhorn", p=2, blur=blur, diameter=diameter, backend="tensorized")
        return divergence(weights, samples, data.new_full((len(data),), 1 / len(data)), data)


def _run_sinkhorn_in_chunks(sources: Tensor, targets: Tensor, epsilon: float, iterations: int) -> EntropicPlan:
    """Apply `run_sinkhorn` to sets of shape `(..., n, dim)`, a few at a time so that the kernels stay in the cache."""
    batch_shape = sources.shape[:-2]
    point_count = sources.shape[-2]
    chunk_size = max(1, get_chunk_size(MAX_CACHED_PAIR_COUNT, sources.device) // point_count**2)
    source_chunks = sources.flatten(0, -3).split(chunk_size)
    target_chunks = targets.flatten(0, -3).split(chunk_size)
    plans = [
        run_sinkhorn(source_chunk, target_chunk, epsilon, iterations)
        for source_chunk, target_chunk in zip(source_chunks, target_chunks, strict=True)
    ]
    return EntropicPlan(
        barycenters=torch.cat([plan.barycenters for plan in plans]).unflatten(0, batch_shape),
        potential=torch.cat([plan.potential for plan in plans]).unflatten(0, batch_shape),
        value=torch.cat([plan.value for plan in plans]).unflatten(0, batch_shape),
    )
