"""The base class of every architecture: a stochastic iterated function system as an `nn.Module`."""

import copy
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ifsgen.errors import IfsgenError
from ifsgen.systems.certificate import (
    ROUNDING_MARGIN,
    TOTAL_VARIATION,
    Certificate,
    DecayBound,
    NoBoundError,
    get_constant,
    select_best_certificate,
)
from ifsgen.systems.gaussian_noise import GaussianNoise

# A projection aims slightly below its target, so that the weights still meet it after rounding to float32.
PROJECTION_SAFETY_FACTOR = 1 - 1e-5


class Step(NamedTuple):
    """The result of one step of `n` chains.

    Attributes:
        state: The new states, of shape `(n, dim)`.
        branch: The map that each chain sampled. Each block defines its own representation.
        log_prob: The log-probabilities of the branches, of shape `(n,)`. They are zero if the selector is
            deterministic or reparameterized.
    """

    state: Tensor
    branch: Any
    log_prob: Tensor


class Block(nn.Module):
    """Branch maps `w_ξ` and a selector kernel `p(ξ | x)`, on states of shape `(n, dim)`.

    A step samples `ξ ~ p(· | x)` and moves `x` to `w_ξ(x)`. Each row is a chain, and must not depend on other rows.
    `T*` denotes the operator that maps the distribution of a step's input to that of its output.

    A subclass implements `noise` and `step`. It adds `mean_step` if that has a closed form, and `constant` with
    `shrink` if a contraction constant can be proved from its weights. The other methods have working defaults.

    Attributes:
        dim: The size of a state.
        orders: The Wasserstein orders that `constant` supports, with the preferred order first.

    >>> class Halve(Block):
    ...     def noise(self, n, generator):
    ...         return torch.randint(2, (n, self.dim), generator=generator)
    ...     def step(self, x, noise):
    ...         return Step((x + noise) / 2, noise, x.new_zeros(len(x)))
    ...     def constant(self, order):
    ...         return torch.tensor(0.5)
    >>> round(Halve(dim=1).certificate().constant, 6)
    0.5
    """

    orders: tuple[int, ...] = (2, 1)

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.dim = dim

    # Stepping.

    def noise(self, n: int, generator: torch.Generator) -> Any:
        """Sample all the randomness of one step of `n` chains.

        The result does not depend on the states, so passing it to `step` twice couples two sets of chains.
        """
        raise NotImplementedError

    def step(self, x: Tensor, noise: Any) -> Step:
        """Select `ξ ~ p(· | x)` as a deterministic function of `noise`, and apply `w_ξ`.

        Args:
            x: The states, of shape `(n, dim)`.
            noise: A result of `self.noise(n, generator)`.
        """
        raise NotImplementedError

    def forward(self, x: Tensor, generator: torch.Generator) -> Step:
        """Take one step from the states `x` with new noise from `generator`."""
        return self.step(x, self.noise(len(x), generator))

    def mean_step(self, x: Tensor) -> Tensor:
        """Compute `E[w_ξ(x) | x]`, which is the output of the ordinary, deterministic network block."""
        raise IfsgenError(f"{type(self).__name__} has no mean step in closed form; set model.deterministic=false.")

    # Structure that sampling, plots and certificates depend on.

    def get_branch_indices(self, branch: Any) -> Tensor | None:
        """Convert `Step.branch` to one integer per data point, for coloring plots. Return None if there is none."""
        return None

    def get_core(self) -> "Block":
        """Return the trained sub-block that carries the state between steps.

        It acts on the first `get_core().dim` coordinates, and no step reads the other coordinates.
        """
        return self

    def get_autoregressive_coefficient(self) -> float | None:
        """Return the factor `ρ` by which noise injection scales the state, or None if there is no noise injection."""
        return None

    def get_input_noise(self) -> GaussianNoise | None:
        """Return the Gaussian noise that a step injects before any other operation, if there is one."""
        return None

    def get_output_radius(self) -> float | None:
        """Return the radius of a ball around the origin that contains every output, if there is one."""
        return None

    # Contraction: the methods that a subclass may override.

    def constant(self, order: int) -> Tensor:
        """Compute a differentiable upper bound on the Lipschitz constant of `T*` in `W_order`, over all inputs.

        Raises:
            NoBoundError: If no bound can be proved.
        """
        raise NoBoundError(f"no Lipschitz bound is known for {type(self).__name__}")

    def least_constant(self) -> float:
        """Return the limit of `constant` as the factor of `shrink` tends to 0, such as the weight of a skip path."""
        return 0.0

    def shrink(self, factor: float) -> None:
        """Scale weights in place, so that `constant − least_constant` is multiplied by at most `factor`."""
        raise NotImplementedError

    def penalty(self, target: float) -> Tensor:
        """Compute the term that training multiplies by `contraction.weight` and adds to the loss.

        The default is the hinge `max(0, constant − target)`.
        """
        return (self.constant(self.orders[0]) - target).relu()

    def get_noise_certificates(self, order: int | None = None) -> list[Certificate]:
        """Return the constants that injected noise proves for any trained weights. They may be 1 or more."""
        return []

    # Contraction: the methods that are derived from those above.

    def certificate(self, order: int | None = None) -> Certificate:
        """Prove the best contraction constant, in float64 and from exact eigenvalues.

        Args:
            order: The Wasserstein order, or None to accept any order.

        Returns:
            A certificate with a constant below 1, or with the reason why there is none.
        """
        reported_order = self.orders[0] if order is None else order
        if not all(tensor.isfinite().all() for tensor in self.state_dict().values()):
            return Certificate(None, reported_order, "its weights are not finite")

        try:
            best = select_best_certificate(self._collect_certificates(order))
        except NoBoundError as error:
            return Certificate(None, reported_order, str(error))
        if get_constant(best) < 1:
            return best

        reason = self.get_uncertifiable_reason(1) if self.least_constant() >= 1 else None
        if reason is None:
            reason = f"the best constant that can be proved is {best.constant:.4g}, not below 1"
        return Certificate(None, reported_order, reason)

    def get_uncertifiable_reason(self, target: float) -> str | None:
        """Explain why no weights can have a proved constant of at most `target`, or return None if some can."""
        if self.get_noise_certificates():
            return None

        try:
            with torch.no_grad():
                self.constant(self.orders[0])
        except NoBoundError as error:
            return str(error)

        min_constant = self.least_constant()
        if min_constant >= target:
            return f"the skip weight keeps every provable constant at {min_constant:g} or more (lower model.skip)"
        return None

    def project(self, target: float) -> float:
        """Shrink the weights until the best proved constant is at most `target`, and return that constant.

        Raises:
            IfsgenError: If `least_constant` is at least `target`, or if the constant is not finite.
            NoBoundError: If no constant can be proved.
        """
        while (constant := get_constant(select_best_certificate(self._collect_certificates(None)))) > target:
            if self.least_constant() >= target or not math.isfinite(constant):
                raise IfsgenError(
                    f"the model cannot be projected to contraction.target={target}; its constant is {constant:.4g}."
                )
            self.shrink_toward(target, constant)
        return constant

    @torch.no_grad()
    def shrink_toward(self, target: float, current_constant: float | Tensor) -> None:
        """Apply one iteration of `project`, given the `current_constant`. Do nothing if that meets `target`."""
        min_constant = self.least_constant()
        if current_constant > target:
            self.shrink(PROJECTION_SAFETY_FACTOR * (target - min_constant) / (float(current_constant) - min_constant))

    def _collect_certificates(self, order: int | None) -> list[Certificate]:
        """Return every proved constant, even those of 1 or more. Raise `NoBoundError` if there is none."""
        candidates = self.get_noise_certificates(order)
        try:
            candidates = [*candidates, self._compute_lipschitz_certificate(order)]
        except NoBoundError:
            if not candidates:
                raise
        return [
            replace(candidate, decay_bounds=self._compute_decay_bounds(candidates, candidate.order))
            for candidate in candidates
        ]

    @torch.no_grad()
    def _compute_lipschitz_certificate(self, order: int | None) -> Certificate:
        """Evaluate `constant` on a float64 copy of the block."""
        if order is None:
            order = self.orders[0]
        if order not in self.orders:
            raise NoBoundError(f"its constant is proved only at order {' or '.join(map(str, self.orders))}")

        constant = float(copy.deepcopy(self).to("cpu", torch.float64).constant(order))
        return Certificate(constant * (1 + ROUNDING_MARGIN), order)

    def _compute_decay_bounds(self, candidates: list[Certificate], order: int) -> tuple[DecayBound, ...]:
        """Derive from `candidates` the bounds on `W_order` to the attractor that hold for any initial distribution.

        They require a ball around the inputs or the outputs, which bounds the distance after the first step.
        """
        input_noise = self.get_input_noise()
        output_radius = self.get_output_radius()

        bounds = []
        for candidate in candidates:
            constant = get_constant(candidate)
            if not constant < 1:
                continue

            if candidate.metric == TOTAL_VARIATION and output_radius:
                decay_rate = constant ** (1 / order)
                bounds.append(DecayBound(2 * output_radius * decay_rate, decay_rate))
            elif candidate.order >= order:  # A bound on W₂ is also a bound on W₁.
                radius = output_radius or math.inf
                if input_noise is not None and constant > 0:
                    radius = min(radius, constant * input_noise.radius)
                if math.isfinite(radius):
                    bounds.append(DecayBound(2 * radius, constant))
        return tuple(bounds)


@contextmanager
def evaluation_mode(module: nn.Module) -> Iterator[None]:
    """Disable gradients and put `module` in evaluation mode, and restore both on exit."""
    was_training = module.training
    module.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        module.train(was_training)
