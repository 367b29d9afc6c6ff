"""One-sided confidence bounds for a mean. The true mean exceeds each bound with probability at most `alpha`.

SciPy is imported inside the functions, because it is slow to import and sampling does not need it.
"""

import math

import numpy as np

# Each step halves an interval of length at most 1, so this many reach the precision of float64.
BISECTION_STEPS = 50


def compute_student_bound(values: np.ndarray | list[float], alpha: float) -> float:
    """Return the Student-t upper bound `mean + t_{1 − alpha, n − 1} · std / √n` from `n` independent `values`.

    Its confidence is exact for normally distributed values, and approximate otherwise.
    """
    from scipy.special import stdtrit

    count = len(values)
    lower_quantile = stdtrit(count - 1, alpha)
    return float(np.mean(values) - lower_quantile * np.std(values, ddof=1) / count**0.5)


def compute_chernoff_bound(mean: float, max_value: float, count: int, alpha: float) -> float:
    """Return an upper bound from the `mean` of `count` independent values in `[0, max_value]`, valid for any `count`.

    The bound is `p · max_value` for the largest `p` with `count · KL(mean / max_value ‖ p) ≤ ln(1 / alpha)`, where KL
    is the divergence between Bernoulli distributions (Hoeffding, 1963, Theorem 1).
    """
    from scipy.special import rel_entr

    if max_value <= 0:
        return 0.0

    observed = min(1.0, mean / max_value)
    low = observed
    high = 1.0
    for _ in range(BISECTION_STEPS):
        middle = (low + high) / 2
        divergence = rel_entr(observed, middle) + rel_entr(1 - observed, 1 - middle)
        if count * divergence > -math.log(alpha):
            high = middle
        else:
            low = middle
    return high * max_value


def compute_bernstein_margin(
    mean_square: float, prior_mean_square: float, max_value: float, count: int, alpha: float
) -> float:
    """Return the margin that turns the mean of independent values into an upper bound, valid for any `count`.

    With `L = ln(1 / alpha)`, the margin is

        √(L / (2 · count)) · (mean_square + prior_mean_square) / √prior_mean_square + max_value · L / count.

    `docs/bounds.md` derives it.

    Args:
        mean_square: An upper bound on the mean of the squared values.
        prior_mean_square: A prediction of `mean_square` that does not depend on the values. The margin is smallest
            when the two are equal.
        max_value: An upper bound on every value.
        count: The number of values.
        alpha: The significance level.
    """
    log_inverse_alpha = -math.log(alpha)
    rate = math.sqrt(log_inverse_alpha / (2 * count))
    variance_term = rate * (mean_square + prior_mean_square) / math.sqrt(prior_mean_square)
    return variance_term + max_value * log_inverse_alpha / count


def compute_convex_quantile(alpha: float) -> float:
    """Return a `k` with `P(f < E f − k · std f) ≤ alpha` for every convex function `f` of a Gaussian vector.

    The worst case is the hinge `(g + z)₊`, where `g` is standard normal and `z` is its `1 − alpha` quantile. The result
    is the hinge's mean divided by its standard deviation, which is 1.74 for `alpha = 0.05`.
    """
    from scipy.special import ndtri

    z = -float(ndtri(alpha))
    density = math.exp(-z * z / 2) / math.sqrt(2 * math.pi)
    mean = z * (1 - alpha) + density
    mean_square = (1 + z * z) * (1 - alpha) + z * density
    return mean / math.sqrt(mean_square - mean**2)
