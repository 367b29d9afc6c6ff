"""Certificates: what has been proved about the contraction of a system."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

# The values of `Certificate.metric`.
WASSERSTEIN = "wasserstein"
TOTAL_VARIATION = "total variation"

# The relative amount by which every proved constant is increased. It covers float64 rounding in the eigenvalue
# routines, whose relative error is about the dimension times 1e-16.
ROUNDING_MARGIN = 1e-10


class NoBoundError(Exception):
    """Raised by `Block.constant` if no contraction constant can be proved. The message is the reason."""


class DecayBound(NamedTuple):
    """The statement `W(T*ᵗα, μ_θ) ≤ scale · rateᵗ⁻¹` for every initial distribution `α` and every `t ≥ 1`."""

    scale: float
    rate: float


@dataclass(frozen=True)
class Certificate:
    """A proof that `d(T*α, T*β) ≤ constant · d(α, β)` with `constant < 1`, or the reason why there is none.

    `T*` maps the distribution of a step's input to that of its output, and `α` and `β` are any two distributions.
    The proof implies that `T*` has exactly one invariant distribution `μ_θ`, whose support is the attractor.

    Attributes:
        constant: The proved contraction constant, or None.
        order: The order of the Wasserstein distances in `metric` and `decay_bounds`.
        reason: Why `constant` is None.
        method: `lipschitz` for a bound on the weights, or `noise` for the bound from injected Gaussian noise.
        metric: The distance `d`: `wasserstein` for `W_order`, or `total variation`.
        decay_bounds: Bounds on the distance `W_order` to `μ_θ` that hold for every initial distribution.
    """

    constant: float | None
    order: int
    reason: str | None = None
    method: str = "lipschitz"
    metric: str = WASSERSTEIN
    decay_bounds: tuple[DecayBound, ...] = ()

    @property
    def certified(self) -> bool:
        """Whether a contraction constant is proved."""
        return self.constant is not None

    def to_json(self) -> dict[str, Any]:
        """Return the certificate's entries in `bound.json`."""
        return {
            "certified": self.certified,
            "constant": self.constant,
            "order": self.order,
            "reason": self.reason,
            "method": self.method if self.certified else None,
            "metric": self.metric if self.certified else None,
        }

    def compute_distance_bound(self, steps: int) -> float | None:
        """Return a proved bound on `W_order(T*ᵗα, μ_θ)` for `t = steps ≥ 1` and every initial distribution `α`.

        The result is None if no ball confines the chains, because the distance then depends on `α`.
        """
        return min((scale * rate ** (steps - 1) for scale, rate in self.decay_bounds), default=None)

    def count_steps_to_distance(self, distance: float) -> int | None:
        """Return the minimum step count for which `compute_distance_bound` is at most `distance`, if it is defined."""
        return min((count_decay_steps(scale / distance, rate) + 1 for scale, rate in self.decay_bounds), default=None)


def get_constant(certificate: Certificate) -> float:
    """Return the constant of a certificate that is known to have one."""
    assert certificate.constant is not None
    return certificate.constant


def select_best_certificate(candidates: list[Certificate]) -> Certificate:
    """Select among `candidates` that all have a constant, which may be 1 or more.

    A constant below 1 has priority. Next comes the Wasserstein metric, which the generalization bound requires, and
    then the smaller constant.
    """

    def get_sort_key(candidate: Certificate) -> tuple[bool, bool, float]:
        constant = get_constant(candidate)
        return not constant < 1, candidate.metric != WASSERSTEIN, constant

    return min(candidates, key=get_sort_key)


def count_decay_steps(initial_ratio: float, decay_rate: float) -> int:
    """Return the minimum `t ≥ 0` with `initial_ratio · decay_rateᵗ ≤ 1`, for `0 ≤ decay_rate < 1`."""
    if initial_ratio <= 1:
        return 0
    if decay_rate == 0:
        return 1
    return math.ceil(math.log(initial_ratio) / -math.log(decay_rate))
