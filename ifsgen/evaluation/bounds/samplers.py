"""Samples for the bounds: from the model's chains, and from a Gaussian baseline.

Chains of finite length only approximate the attractor. `bound_remainder` bounds that error.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ifsgen.evaluation.bounds.confidence import compute_student_bound
from ifsgen.systems import Block, Certificate, sampling
from ifsgen.systems.certificate import count_decay_steps
from ifsgen.systems.contexts import Contexts
from ifsgen.systems.norms import compute_gram_root


class ChainSampler(NamedTuple):
    """Draws samples from independent chains of `block` that start from noise and run for `steps` steps."""

    block: Block
    contexts: Contexts
    steps: int
    generator: torch.Generator

    def sample_states(self, count: int) -> Tensor:
        """Return the final states of `count` chains, of shape `(count, block.dim)`."""
        chunks = sampling.iter_sample_chunks(self.block, count, self.steps, self.generator, self.contexts)
        return torch.cat(list(chunks))

    def sample_points(self, count: int) -> Tensor:
        """Return `count` independent points, of shape `(count, point_dim)`."""
        return self.sample_point_sets(count, 1)[:, 0]

    def sample_point_sets(self, set_count: int, set_size: int) -> Tensor:
        """Return independent sets of points, of shape `(set_count, set_size, point_dim)`.

        The points of one set may come from the same context, and so may depend on each other.
        """
        states = self.sample_states(set_count * self.contexts.count_states(set_size))
        points = self.contexts.to_points(states).unflatten(0, (set_count, -1))
        if self.contexts.points_per_state == 1:
            return points

        # Each position in a context has its own distribution, and `Model.sample` returns all positions equally often.
        positions = torch.rand(points.shape[:2], generator=self.generator, device=points.device).argsort(1)
        return points.take_along_dim(positions[:, :set_size, None], 1)


class GaussianBaseline:
    """The Gaussian with the mean and covariance of `rows`, which a useful model must outperform.

    Attributes:
        mean: The mean, of shape `(dim,)`.
        root: A matrix with orthogonal rows such that `root.T @ root` is the covariance.
    """

    def __init__(self, rows: Tensor, generator: torch.Generator) -> None:
        self.generator = generator
        self.mean = rows.double().mean(0)
        self.root = compute_gram_root((rows - self.mean) / max(1, len(rows) - 1) ** 0.5)

    def sample_points(self, count: int) -> Tensor:
        """Return `count` independent points, of shape `(count, dim)`."""
        return self.sample_point_sets(count, 1)[:, 0]

    def sample_point_sets(self, set_count: int, set_size: int) -> Tensor:
        """Return independent points, of shape `(set_count, set_size, dim)`."""
        noise = torch.randn(set_count, set_size, len(self.root), generator=self.generator, device=self.mean.device)
        return (noise.double() @ self.root + self.mean).float()


class Remainder(NamedTuple):
    """A bound on the Wasserstein distance from the distribution of finite chains to the attractor.

    Attributes:
        steps: The length of the chains.
        distance: The bound.
        proved: Whether the certificate proves it. Otherwise it is a confidence bound from pilot chains.
    """

    steps: int
    distance: float
    proved: bool


def bound_remainder(
    block: Block, certificate: Certificate, tolerance: float, alpha: float, generator: torch.Generator
) -> Remainder:
    """Find the fewest steps that bring chains within `tolerance` of the attractor, up to `MAX_BURN_IN`.

    Args:
        block: A certified system.
        certificate: Its certificate.
        tolerance: The target Wasserstein distance.
        alpha: The significance level, which applies only if the certificate alone proves no bound.
        generator: The source of the pilot chains.
    """
    steps = certificate.count_steps_to_distance(tolerance)
    if steps is not None:
        steps = min(steps, sampling.MAX_BURN_IN)
        distance = certificate.compute_distance_bound(steps)
        assert distance is not None
        return Remainder(steps, distance, proved=True)

    # With ν the initial distribution, W(T*ᵗν, μ_θ) ≤ cᵗ W(ν, T*ν) / (1 − c). Any coupling bounds W(ν, T*ν) from above,
    # such as that of each initial state with its successor.
    constant = certificate.constant
    assert constant is not None
    initial_states = sampling.sample_initial_states(block, sampling.PILOT_CHAIN_COUNT, generator)
    displacements = sampling.advance_chains(block, initial_states, 1, generator) - initial_states
    costs = displacements.double().norm(dim=1) ** certificate.order
    first_step_distance = compute_student_bound(costs.cpu().numpy(), alpha) ** (1 / certificate.order)
    initial_distance = first_step_distance / (1 - constant)

    steps = min(max(1, count_decay_steps(initial_distance / tolerance, constant)), sampling.MAX_BURN_IN)
    return Remainder(steps, constant**steps * initial_distance, proved=False)
