"""Projected Levenberg–Marquardt descent of a batch of packed systems on a least-squares loss.

The *parameters* of a system are the entries of its packed array in row-major order, except that each probability is
replaced by its logarithm. Derivatives in the log-probabilities include the renormalization to a sum of 1.
"""

from typing import NamedTuple, Protocol, Self

import numpy as np
from numpy.typing import NDArray

from ifsgen.inverse.budget import TimeBudget
from ifsgen.inverse.constraints import ContractionConstraints
from ifsgen.inverse.packing import FloatArray, get_probabilities

DEFAULT_DAMPING = 0.03
MIN_DAMPING = 1e-5
DAMPING_FACTOR_ON_ACCEPT = 0.3
DAMPING_FACTOR_ON_REJECT = 6.0
# One step changes a probability by at most a factor of 5 in either direction.
MIN_RELATIVE_PROBABILITY_CHANGE = -0.8
MAX_RELATIVE_PROBABILITY_CHANGE = 4.0


class QuadraticModel(NamedTuple):
    """The Gauss–Newton model `loss + 2 gradientᵀδ + δᵀ hessian δ` of each system's loss after a parameter change δ."""

    loss: FloatArray  # (system_count,)
    gradient: FloatArray  # (system_count, parameter_count)
    hessian: FloatArray  # (system_count, parameter_count, parameter_count)

    @classmethod
    def from_residuals(cls, residuals: NDArray[np.floating], jacobian: NDArray[np.floating]) -> Self:
        """Build the model of the sum of squared residuals.

        Args:
            residuals: Shape `(system_count, residual_count)`.
            jacobian: Their derivatives, of shape `(system_count, parameter_count, residual_count)`.
        """
        return cls(
            loss=np.einsum("bm,bm->b", residuals, residuals),
            gradient=(jacobian @ residuals[..., None])[..., 0],
            hessian=jacobian @ jacobian.swapaxes(1, 2),
        )


class CollageLoss(Protocol):
    """A least-squares collage error of a batch of packed systems."""

    def evaluate(self, systems: FloatArray) -> QuadraticModel:
        """Return the loss of each system, with its derivatives."""

    def estimate_seconds(self, systems: FloatArray) -> float:
        """Return the nominal seconds of one descent step, for `TimeBudget.charge`."""


class Population(NamedTuple):
    """A batch of packed systems and the loss of each."""

    systems: FloatArray
    losses: FloatArray


def run_descent(
    loss: CollageLoss,
    systems: FloatArray,
    step_count: int,
    budget: TimeBudget,
    constraints: ContractionConstraints,
    initial_damping: float = DEFAULT_DAMPING,
) -> Population:
    """Take `step_count` steps, or as many as `budget` allows, from each of `systems`, which are not modified.

    Each system has its own damping, and accepts a step only if it lowers its loss.
    """
    step_seconds = loss.estimate_seconds(systems)
    systems = systems.copy()
    model = loss.evaluate(systems)
    budget.charge(step_seconds)
    dampings = np.full(len(systems), initial_damping)

    for _ in range(step_count):
        if budget.remaining_seconds < step_seconds:
            break
        trial_systems = constraints.project(systems + _compute_step(systems, model, dampings))
        trial_model = loss.evaluate(trial_systems)
        budget.charge(step_seconds)

        is_accepted = trial_model.loss < model.loss
        systems[is_accepted] = trial_systems[is_accepted]
        for field, trial_field in zip(model, trial_model, strict=True):
            field[is_accepted] = trial_field[is_accepted]
        factors = np.where(is_accepted, DAMPING_FACTOR_ON_ACCEPT, DAMPING_FACTOR_ON_REJECT)
        dampings = np.maximum(dampings * factors, MIN_DAMPING)
    return Population(systems, model.loss)


def _compute_step(systems: FloatArray, model: QuadraticModel, dampings: FloatArray) -> FloatArray:
    """Return the damped Gauss–Newton step, as an array to add to `systems`."""
    parameters_per_map = systems.shape[-1]
    probabilities = get_probabilities(systems)

    # Each map's damping is proportional to its probability, like its curvature, so that rare maps do not stall.
    damping_weights = np.repeat(probabilities, parameters_per_map, axis=1)
    hessian = model.hessian.astype(np.float64)
    diagonal = np.einsum("bii->bi", hessian)  # a writable view
    diagonal += damping_weights * (dampings * (diagonal.sum(1) + 1e-12) / parameters_per_map)[:, None]
    step = -np.linalg.solve(hessian, model.gradient[..., None]).reshape(systems.shape)

    # To first order, a change of log p is a relative change of p.
    relative_changes = np.clip(step[..., -1], MIN_RELATIVE_PROBABILITY_CHANGE, MAX_RELATIVE_PROBABILITY_CHANGE)
    step[..., -1] = probabilities * relative_changes
    return step
