"""Measure how often each 95% bound holds, on distributions whose true distances are known.

Run `python benchmarks/coverage.py`. Each trial samples a dataset, splits it as a training run does, and bounds the
error of two models whose attractors are known. The *shifted* model is the true distribution translated, and is bounded
at order 1. The *narrow* model lacks the distribution's tail, and is bounded at order 2.
"""

import argparse
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy import special, stats
from torch import Tensor

from ifsgen.config import ReportConfig
from ifsgen.data import compute_default_held_out_fraction, split_rows
from ifsgen.evaluation.bounds.columns import ColumnData
from ifsgen.evaluation.bounds.model_error import compute_bounds
from ifsgen.systems import Block
from ifsgen.systems.block import Step

DEFAULT_ROW_COUNTS = (50, 300, 3000)
ORDER_BY_MODEL = {"shifted": 1, "narrow": 2}
# The shift is large, so that sampling noise does not make up for a margin that is too small.
MODEL_SHIFT = 2.0
# The narrow model is truncated at this quantile in one dimension, and has this standard deviation in several.
NARROW_MAX_QUANTILE = 0.9
NARROW_STD = 0.5
# The probability that a step keeps its state. It sets the contraction constant.
KEEP_PROBABILITY = 0.01
BURN_IN_STEPS = 8


class QuadratureGrid(NamedTuple):
    """The midpoints and widths of cells that cover (0, 1)."""

    midpoints: np.ndarray
    widths: np.ndarray


def build_quadrature_grid(resolution: int) -> QuadratureGrid:
    """Build cells of width `1 / resolution`, which shrink geometrically in the outer 1% on each side."""
    tail_edges = np.geomspace(1e-13, 0.01, resolution // 5)[:-1]
    central_edges = np.linspace(0.01, 0.99, 98 * resolution // 100 + 1)
    edges = np.r_[0, tail_edges, central_edges, 1 - tail_edges[::-1], 1]
    return QuadratureGrid(midpoints=(edges[1:] + edges[:-1]) / 2, widths=np.diff(edges))


FINE_GRID = build_quadrature_grid(10_000)
COARSE_GRID = build_quadrature_grid(400)  # for the double integral of the kernel distance


class UnivariateDistribution(NamedTuple):
    """A distribution on the real line, defined by its quantile function. Distances are computed by quadrature."""

    quantile: Callable[[np.ndarray], np.ndarray]
    dim: int = 1

    def sample(self, count: int, generator: torch.Generator) -> Tensor:
        uniforms = torch.rand(count, 1, generator=generator, dtype=torch.float64)
        return torch.tensor(self.quantile(uniforms.numpy())).float()

    def build_model_distribution(self, model_name: str) -> "UnivariateDistribution":
        if model_name == "shifted":
            return UnivariateDistribution(lambda u: self.quantile(u) + MODEL_SHIFT)
        return UnivariateDistribution(lambda u: self.quantile(np.minimum(u, NARROW_MAX_QUANTILE)))

    def compute_wasserstein_distance(
        self, other: "UnivariateDistribution", order: int, radius: float = np.inf
    ) -> float:
        """Compute `W_order` between the projections of both distributions onto `[−radius, radius]`."""
        quantiles = self.quantile(FINE_GRID.midpoints).clip(-radius, radius)
        other_quantiles = other.quantile(FINE_GRID.midpoints).clip(-radius, radius)
        return float(FINE_GRID.widths @ np.abs(quantiles - other_quantiles) ** order) ** (1 / order)

    def compute_kernel_distance(self, other: "UnivariateDistribution", scale: float) -> float:
        """Compute the maximum mean discrepancy for the kernel `exp(−(x − y)² / (2 scale²))`."""
        points = np.r_[self.quantile(COARSE_GRID.midpoints), other.quantile(COARSE_GRID.midpoints)] / scale
        signed_weights = np.r_[COARSE_GRID.widths, -COARSE_GRID.widths]
        # The clamp avoids subnormal values, which are slow.
        gram = torch.from_numpy(points - points[:, None]).square_().clamp_(max=100).mul_(-0.5).exp_().numpy()
        return max(0.0, signed_weights @ gram @ signed_weights) ** 0.5

    def compute_kolmogorov_distances(self, other: "UnivariateDistribution") -> np.ndarray:
        """Compute the largest difference of the CDFs, as an array with one entry for the only column."""
        quantiles = self.quantile(FINE_GRID.midpoints)
        other_quantiles = other.quantile(FINE_GRID.midpoints)
        points = np.r_[quantiles, other_quantiles]
        cumulative_widths = np.r_[0, FINE_GRID.widths.cumsum()]
        cdf = cumulative_widths[quantiles.searchsorted(points, "right")]
        other_cdf = cumulative_widths[other_quantiles.searchsorted(points, "right")]
        return np.abs(cdf - other_cdf).max(keepdims=True)

    def compute_tail_mass(self, radius: float) -> float:
        """Compute the probability that `|x| > radius`, allowing for the rounding of `radius` to float32."""
        return float(FINE_GRID.widths @ (np.abs(self.quantile(FINE_GRID.midpoints)) > radius * (1 + 1e-6)))


class IsotropicGaussian(NamedTuple):
    """`N(shift · e₁, std² I)`. The distances are closed forms that require `self` to be the standard Gaussian."""

    dim: int
    shift: float = 0.0
    std: float = 1.0

    def sample(self, count: int, generator: torch.Generator) -> Tensor:
        return self.std * torch.randn(count, self.dim, generator=generator) + self.shift * torch.eye(self.dim)[0]

    def build_model_distribution(self, model_name: str) -> "IsotropicGaussian":
        if model_name == "shifted":
            return IsotropicGaussian(self.dim, shift=MODEL_SHIFT)
        return IsotropicGaussian(self.dim, std=NARROW_STD)

    def compute_wasserstein_distance(self, other: "IsotropicGaussian", order: int, radius: float = np.inf) -> float:
        """Compute `W_order` to a shifted or a scaled Gaussian. `radius` is ignored: projection could only lower it."""
        return other.shift + (1 - other.std) * stats.chi(self.dim).moment(order) ** (1 / order)

    def compute_kernel_distance(self, other: "IsotropicGaussian", scale: float) -> float:
        def compute_mean_kernel(variance: float, shift: float) -> float:
            """Compute `E k(x, y)` for `x − y ~ N(shift · e₁, variance · I)`."""
            return (1 + variance / scale**2) ** (-self.dim / 2) * np.exp(-(shift**2) / 2 / (scale**2 + variance))

        self_term = compute_mean_kernel(2, 0)
        other_term = compute_mean_kernel(2 * other.std**2, 0)
        cross_term = compute_mean_kernel(1 + other.std**2, other.shift)
        return (self_term + other_term - 2 * cross_term) ** 0.5

    def compute_kolmogorov_distances(self, other: "IsotropicGaussian") -> np.ndarray:
        points = np.linspace(-4, 4, 801)[:, None]
        other_mean = other.shift * np.eye(self.dim)[0]
        return np.abs(special.ndtr(points) - special.ndtr((points - other_mean) / other.std)).max(0)

    def compute_tail_mass(self, radius: float) -> float:
        return float(special.chdtrc(self.dim, radius**2))


class ResamplingBlock(Block):
    """Keeps its state with `KEEP_PROBABILITY`, and otherwise samples `distribution`, which is therefore invariant."""

    def __init__(self, distribution: UnivariateDistribution | IsotropicGaussian) -> None:
        super().__init__(distribution.dim)
        self.distribution = distribution

    def noise(self, n: int, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        keeps_state = torch.rand(n, 1, generator=generator) < KEEP_PROBABILITY
        return keeps_state, self.distribution.sample(n, generator)

    def step(self, x: Tensor, noise: tuple[Tensor, Tensor]) -> Step:
        keeps_state, new_states = noise
        return Step(torch.where(keeps_state, x, new_states), None, x.new_zeros(len(x)))

    def constant(self, order: int) -> Tensor:
        return torch.tensor(KEEP_PROBABILITY ** (1 / order), dtype=torch.float64)


DISTRIBUTIONS: dict[str, Any] = {
    "Gaussian, 1 dimension": UnivariateDistribution(special.ndtri),
    "Gaussian, 32 dimensions": IsotropicGaussian(32),
    "lognormal, σ = 2": UnivariateDistribution(lambda u: np.exp(2 * special.ndtri(u))),
    "1% outlier": UnivariateDistribution(lambda u: special.ndtri(u) + 100.0 * (u > 0.99)),
    "discrete": UnivariateDistribution(lambda u: np.array([0.0, 1, 2, 5])[np.searchsorted([0.7, 0.9, 0.97], u)]),
    "repeated rows": UnivariateDistribution(special.ndtri),
}


def run_trial(distribution_name: str, row_count: int, model_name: str, seed: int) -> dict[str, bool]:
    """Return whether each bound held for one dataset.

    `unprojected` compares the Wasserstein bound with the distance including the whole tail, which it does not claim.
    """
    distribution = DISTRIBUTIONS[distribution_name]
    attractor = distribution.build_model_distribution(model_name)
    order = ORDER_BY_MODEL[model_name]
    generator = torch.Generator().manual_seed(seed)

    distinct_count = max(25, row_count // 20) if distribution_name == "repeated rows" else row_count
    data = distribution.sample(distinct_count, generator).repeat(row_count // distinct_count, 1)
    train_rows, held_out_rows = split_rows(data.numpy(), compute_default_held_out_fraction(row_count), seed)
    held_out = data[held_out_rows]

    columns = ColumnData([str(index) for index in range(distribution.dim)], held_out.numpy(), Tensor.numpy)
    block = ResamplingBlock(attractor)
    config = ReportConfig(order=order)
    bounds = compute_bounds(block, data[train_rows], held_out, BURN_IN_STEPS, config, generator, columns)

    kernel_distance = distribution.compute_kernel_distance(attractor, bounds.kernel.scale)
    column_bounds = np.array([column.bound for column in bounds.columns.values()])
    return {
        "Wasserstein": bounds.best >= distribution.compute_wasserstein_distance(attractor, order, bounds.radius),
        "tail": bounds.beyond >= distribution.compute_tail_mass(bounds.radius),
        "lower": bounds.lower <= distribution.compute_wasserstein_distance(attractor, 1),
        "asymptotic": bounds.kernel.bound >= kernel_distance,
        "finite-sample": bounds.kernel.finite_sample >= kernel_distance,
        "columns": all(column_bounds >= distribution.compute_kolmogorov_distances(attractor)),
        "unprojected": bounds.best >= distribution.compute_wasserstein_distance(attractor, order),
    }


def measure_coverage(distribution_name: str, row_count: int, model_name: str, trial_count: int) -> dict[str, float]:
    """Return the fraction of trials in which each bound held."""
    results = [run_trial(distribution_name, row_count, model_name, seed) for seed in range(trial_count)]
    return {name: float(np.mean([result[name] for result in results])) for name in results[0]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=200)
    parser.add_argument("--rows", nargs="+", type=int, default=DEFAULT_ROW_COUNTS)
    options = parser.parse_args()

    for row_count in options.rows:
        for distribution_name in DISTRIBUTIONS:
            for model_name in ORDER_BY_MODEL:
                coverage = measure_coverage(distribution_name, row_count, model_name, options.trials)
                fractions = " ".join(f"{name}={fraction:.3f}" for name, fraction in coverage.items())
                print(f"{row_count:5} {distribution_name:24} {model_name:8} {fractions}", flush=True)


if __name__ == "__main__":
    main()
