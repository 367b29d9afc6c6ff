"""A lower bound on the Wasserstein distance: `W_q ≥ W_1 ≥ E f(data) − E f(model)` for every 1-Lipschitz witness `f`.

The witness is chosen on training rows and then clipped. Its mean difference on held-out rows therefore has a confidence
bound that holds for any number of rows, however heavy the tails are.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

from ifsgen.evaluation.bounds.confidence import compute_bernstein_margin

# The points of each distribution from which the candidate witnesses are built.
MAX_SUPPORT_POINTS = 400
# The points of each distribution on which one candidate is selected.
MAX_SELECTION_POINTS = 1000
MAX_HELD_OUT_ROWS = 8000
# A witness is clipped to these quantiles of its values.
CLIP_QUANTILES = (0.005, 0.995)
POINTS_PER_CHUNK = 1024
# POT's default of 100,000 iterations can stop before the optimum.
MAX_SIMPLEX_ITERATIONS = 10**7


def build_witnesses(data: Tensor, samples: Tensor) -> Callable[[Tensor], Tensor]:
    """Build 1-Lipschitz functions that are likely to be larger on `data` than on `samples`.

    Args:
        data: Real points, of shape `(data_count, dim)`.
        samples: The model's points, of shape `(sample_count, dim)`.

    Returns:
        A function from points of shape `(count, dim)` to the values of all witnesses, of shape `(count, 7)`.
    """
    data = data.double()
    samples = samples.double()
    mean_direction = F.normalize(data.mean(0) - samples.mean(0), dim=0)
    center = data.median(0).values
    sample_potentials = _solve_dual_potentials(data, samples)

    def evaluate_chunk(points: Tensor) -> Tensor:
        distances_to_samples = torch.cdist(points, samples)
        to_nearest_sample = distances_to_samples.amin(1)
        to_nearest_data = torch.cdist(points, data).amin(1)
        to_center = (points - center).norm(dim=1)
        witnesses = [
            points @ mean_direction,  # The means differ.
            to_center,  # The samples are too concentrated.
            -to_center,  # The samples are too dispersed.
            to_nearest_sample,  # The samples miss part of the data.
            -to_nearest_data,  # Some samples lie far from the data.
            (to_nearest_sample - to_nearest_data) / 2,  # Both of the previous two.
            (distances_to_samples - sample_potentials).amin(1),  # The optimal witness for the support points.
        ]
        return torch.stack(witnesses, 1)

    return lambda points: torch.cat([evaluate_chunk(chunk.double()) for chunk in points.split(POINTS_PER_CHUNK)])


def compute_lower_bound(train: Tensor, held_out: Tensor, sample_points: Callable[[int], Tensor], alpha: float) -> float:
    """Return a lower confidence bound on `W_1` between the data distribution and the model's.

    Args:
        train: Training rows in random order, of shape `(train_count, dim)`. They build and select the witness.
        held_out: Independent rows in random order, of shape `(held_out_count, dim)`. They give the bound.
        sample_points: A function that draws `count` independent points of the model, of shape `(count, dim)`.
        alpha: The significance level.
    """
    held_out = held_out[:MAX_HELD_OUT_ROWS]
    support_count = min(MAX_SUPPORT_POINTS, len(train) // 2)
    evaluate_witnesses = build_witnesses(train[:support_count], sample_points(support_count))

    # Fix each witness's clipping range, and predict the mean and variance of its differences, on other training rows.
    selection_rows = train[support_count : support_count + MAX_SELECTION_POINTS]
    data_values = evaluate_witnesses(selection_rows)
    sample_values = evaluate_witnesses(sample_points(len(selection_rows)))
    low, high = torch.cat([data_values, sample_values]).quantile(data_values.new_tensor(CLIP_QUANTILES), dim=0)
    differences = data_values.clamp(low, high) - sample_values.clamp(low, high)
    prior_means = differences.mean(0).tolist()
    prior_variances = (differences.var(0) + (high - low).square() / len(differences) + 1e-30).tolist()

    def bound_mean_difference(index: int, mean: float, mean_square_deviation: float) -> float:
        max_shortfall = prior_means[index] + float(high[index] - low[index])  # of a difference below its prior mean
        return mean - compute_bernstein_margin(
            mean_square_deviation, prior_variances[index], max_shortfall, len(held_out), alpha
        )

    def predict_bound(index: int) -> float:
        return bound_mean_difference(index, prior_means[index], prior_variances[index])

    best = max(range(len(prior_means)), key=predict_bound)

    data_values = evaluate_witnesses(held_out).clamp(low, high)
    sample_values = evaluate_witnesses(sample_points(len(held_out))).clamp(low, high)
    differences = (data_values - sample_values)[:, best]
    mean_square_deviation = float((differences - prior_means[best]).square().mean())
    return max(0.0, bound_mean_difference(best, float(differences.mean()), mean_square_deviation))


def _solve_dual_potentials(data: Tensor, samples: Tensor) -> Tensor:
    """Return the Kantorovich potential at each sample, for exact `W_1` transport from `data` to `samples`."""
    import ot  # POT takes over a second to import.

    costs = torch.cdist(data, samples).cpu().numpy()
    cost_scale = costs.max() or 1.0
    _, log = ot.emd(
        ot.unif(len(data)), ot.unif(len(samples)), costs / cost_scale, numItermax=MAX_SIMPLEX_ITERATIONS, log=True
    )
    return torch.from_numpy(log["v"] * cost_scale).to(data)
