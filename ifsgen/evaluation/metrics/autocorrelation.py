"""The autocorrelation of the latent state on the attractor, at the lags 1, 2, 4, …

With `C_k = Cov(X_k, X_0)` for a stationary chain, the autocorrelation at lag `k` is `‖C_k‖_F / ‖C_0‖_F`. Unlike the
trace of `C_k`, the Frobenius norm does not change if a step rotates or reflects the state.
"""

import torch
from torch import Tensor

from ifsgen.systems import Block, sampling
from ifsgen.systems.contexts import Contexts

# A true autocorrelation of 0 is estimated as about 1 / √chain_count or less.
CHAIN_COUNT = 4096
# A state of several points costs more to step, so there are fewer chains of such states, but at least this many.
MIN_CHAIN_COUNT = 512
# The lags go up to the burn-in, limited to this range.
MIN_LAST_LAG = 4
MAX_LAST_LAG = 256
# The attractor counts as one point if its standard deviation per coordinate is within the error of the burn-in.
MIN_STATE_STD = 2 * sampling.HIGH_DIMENSION_TOLERANCE


def list_lags(lag_count: int) -> list[int]:
    """List the first `lag_count` lags: 1, 2, 4, …"""
    return [2**exponent for exponent in range(lag_count)]


def estimate_autocorrelation(
    block: Block, contexts: Contexts, burn_in: int, generator: torch.Generator
) -> list[float] | None:
    """Estimate the autocorrelation of the coordinates that a step reads, from independent chains.

    Args:
        block: The system.
        contexts: The layout of points in a state.
        burn_in: The number of steps that bring a chain from noise to the attractor.
        generator: The source of the chains' noise.

    Returns:
        A value in `[0, 1]` for each of the lags 1, 2, 4, … It is None if the autocorrelation is undefined, because the
        attractor is one point or because the chains diverge after the burn-in.
    """
    core = block.get_core()
    chain_count = max(MIN_CHAIN_COUNT, CHAIN_COUNT // contexts.points_per_state)
    initial_states = torch.cat(list(sampling.iter_sample_chunks(core, chain_count, burn_in, generator, contexts)))
    last_lag = min(max(burn_in, MIN_LAST_LAG), MAX_LAST_LAG)
    initial_square_norm = _estimate_square_covariance_norm(initial_states, initial_states)

    autocorrelation = []
    states = initial_states
    previous_lag = 0
    for lag in list_lags(last_lag.bit_length()):
        states = sampling.advance_chains(core, states, lag - previous_lag, generator)
        previous_lag = lag
        if not MIN_STATE_STD < states.var(0).mean().sqrt() < sampling.DIVERGENCE_THRESHOLD:  # This also catches NaN.
            return None

        # Both ends normalize the estimate, which cancels most of the sampling error of the variance.
        normalizer = (initial_square_norm * _estimate_square_covariance_norm(states, states)) ** 0.5
        square_ratio = _estimate_square_covariance_norm(initial_states, states) / normalizer if normalizer else 0.0
        autocorrelation.append(min(1.0, square_ratio**0.5))
    return autocorrelation


def _estimate_square_covariance_norm(first: Tensor, second: Tensor) -> float:
    """Estimate `‖Cov(x, y)‖_F²` as the mean of `(x_i · x_j) (y_i · y_j)` over all `i ≠ j`, or 0 if that is negative.

    The terms with `i = j` would add a bias that grows with `dim / chain_count`.

    Args:
        first: The states `x`, of shape `(chain_count, dim)`.
        second: The states `y` of the same chains, of the same shape.
    """
    chain_count, dim = first.shape
    first = first.double() - first.double().mean(0)
    second = second.double() - second.double().mean(0)

    # The two forms of the sum over all i and j are equal. The one with the smaller matrices is used.
    products = (first.T @ second).square() if dim <= chain_count else (first @ first.T) * (second @ second.T)
    diagonal_sum = first.square().sum(1) @ second.square().sum(1)
    return max(0.0, float(products.sum() - diagonal_sum) / (chain_count * (chain_count - 1)))
