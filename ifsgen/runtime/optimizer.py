"""Adam, and Muon for weight matrices. The state is kept in buffers, so that a checkpoint is a flat dict of tensors.

This module calls torch's fused Adam as a function, and uses no `torch.optim` class. Those classes import the compiler,
which takes longer than a small job. `torch.optim.Muon` also accepts no convolution kernels, and computes in bfloat16,
which most CPUs emulate.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.optim.adam import adam

ADAM_BETA1 = 0.9
ADAM_BETA2 = 0.99
ADAM_EPSILON = 1e-10

# Muon's Nesterov momentum of 0.9, as the weights of two interpolations.
MUON_MOMENTUM = 0.9
MUON_GRADIENT_WEIGHT = 0.1
MUON_UPDATE_RMS = 0.2  # about that of an Adam update, so that one learning rate serves both methods
NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.775, 2.0315)  # of σ, σ³ and σ⁵, from Jordan et al. (2024)
NEWTON_SCHULZ_ITERATIONS = 4


class _ParameterState(NamedTuple):
    """A parameter and its optimizer state. Muon uses `first_moment` alone, as its momentum."""

    parameter: Tensor
    first_moment: Tensor
    second_moment: Tensor
    step_count: Tensor


class Optimizer(nn.Module):
    """Adam, optionally with Muon for some parameters. A step updates only the parameters that have a gradient.

    Args:
        parameters: The tensors to optimize. Those that require no gradient are ignored.
        muon: Whether parameters with two or more dimensions take Muon's orthogonalized steps.
    """

    def __init__(self, parameters: Iterable[Tensor], muon: bool = False) -> None:
        super().__init__()
        self.uses_muon = muon
        self._states: list[_ParameterState] = []
        trainable_parameters = [parameter for parameter in parameters if parameter.requires_grad]
        for index, parameter in enumerate(trainable_parameters):
            state = _ParameterState(
                parameter,
                first_moment=torch.zeros_like(parameter),
                second_moment=torch.zeros_like(parameter),
                step_count=torch.zeros((), device=parameter.device),
            )
            # The buffer names are keys in checkpoints.
            self.register_buffer(f"mean{index}", state.first_moment)
            self.register_buffer(f"square{index}", state.second_moment)
            self.register_buffer(f"count{index}", state.step_count)
            self._states.append(state)

    def get_gradients(self) -> list[Tensor]:
        """Return the gradients that the next step will use."""
        return [state.parameter.grad for state in self._states if state.parameter.grad is not None]

    @torch.no_grad()
    def step(self, learning_rate: float) -> None:
        """Update the parameters that have a gradient, and set their gradients to None."""
        adam_states = []
        adam_gradients = []
        for state in self._states:
            gradient = state.parameter.grad
            if gradient is None:
                continue
            state.parameter.grad = None
            if self.uses_muon and state.parameter.ndim > 1:
                _apply_muon_step(state, gradient, learning_rate)
            else:
                adam_states.append(state)
                adam_gradients.append(gradient)
        if adam_states:
            _apply_adam_step(adam_states, adam_gradients, learning_rate)


def _apply_adam_step(states: Sequence[_ParameterState], gradients: list[Tensor], learning_rate: float) -> None:
    adam(
        params=[state.parameter for state in states],
        grads=gradients,
        exp_avgs=[state.first_moment for state in states],
        exp_avg_sqs=[state.second_moment for state in states],
        max_exp_avg_sqs=[],
        state_steps=[state.step_count for state in states],
        fused=True,
        amsgrad=False,
        maximize=False,
        beta1=ADAM_BETA1,
        beta2=ADAM_BETA2,
        lr=learning_rate,
        weight_decay=0.0,
        eps=ADAM_EPSILON,
    )


def _apply_muon_step(state: _ParameterState, gradient: Tensor, learning_rate: float) -> None:
    """Step along the orthogonalized Nesterov momentum. A convolution kernel is a matrix with a row per filter."""
    parameter = state.parameter
    momentum = state.first_moment.lerp_(gradient, MUON_GRADIENT_WEIGHT)
    direction = gradient.lerp(momentum, MUON_MOMENTUM).reshape(len(parameter), -1)
    step_size = MUON_UPDATE_RMS * learning_rate * max(direction.shape) ** 0.5
    parameter.sub_(_orthogonalize(direction).view(parameter.shape), alpha=step_size)


def _orthogonalize(matrix: Tensor) -> Tensor:
    """Normalize `matrix`, and move its singular values toward 1 by the Newton–Schulz iteration `σ ← aσ + bσ³ + cσ⁵`.

    Each iteration multiplies by a polynomial in the smaller Gram matrix. These factors are accumulated, so that only
    the first and the last matrix product involve the longer dimension.
    """
    is_tall = matrix.shape[0] > matrix.shape[1]
    gram = matrix.T @ matrix if is_tall else matrix @ matrix.T
    squared_norm = gram.trace() + 1e-24
    gram /= squared_norm

    factor = _evaluate_newton_schulz_polynomial(gram)
    product = factor * squared_norm.rsqrt()
    for _ in range(NEWTON_SCHULZ_ITERATIONS - 1):
        gram = factor @ gram @ factor
        factor = _evaluate_newton_schulz_polynomial(gram)
        product = factor @ product
    return matrix @ product if is_tall else product @ matrix


def _evaluate_newton_schulz_polynomial(gram: Tensor) -> Tensor:
    """Return `a I + b gram + c gram²`."""
    a, b, c = NEWTON_SCHULZ_COEFFICIENTS
    polynomial = torch.addmm(gram, gram, gram, beta=b, alpha=c)
    polynomial.diagonal().add_(a)
    return polynomial
