"""The baselines that a user would otherwise run: a plain stochastic IFS, flow matching and Gaussian mixtures.

Each `fit_*` function takes standardized points of shape `(row_count, dim)` and a budget, and returns a `Sampler`.
"""

import time
import warnings
from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from geomloss import SamplesLoss
from sklearn.mixture import GaussianMixture
from torch import Tensor, nn
from torch.nn.functional import normalize, threshold

# Returns the requested number of samples.
type Sampler = Callable[[int], np.ndarray]

# Each baseline has one set of hyperparameters for up to this many dimensions, and another for more.
MAX_LOW_DIM = 3

PLAIN_EXPERT_COUNT = 16
PLAIN_CONTRACTION_CONSTANT = 0.9
PLAIN_BATCH_SIZE = 512
PLAIN_BURN_IN_STEPS = 30

FLOW_BATCH_SIZE = 256
FLOW_EULER_STEPS = 32

KMEANS_ITERATIONS = 10
EM_ITERATIONS = 15
EM_CHUNK_SIZE = 4096
# Smaller responsibilities are set to zero, because subnormal values slow down the matrix product.
MIN_RESPONSIBILITY = 1e-8


class MixtureParameters(NamedTuple):
    """A Gaussian mixture with unnormalized weights, and the Cholesky factor of each covariance."""

    weights: Tensor
    means: Tensor
    cholesky_factors: Tensor


class SpectralNormLinear(nn.Module):
    """One matrix for each expert, limited to a spectral norm of 1 by one power iteration per call."""

    def __init__(self, matrices: Tensor) -> None:
        super().__init__()
        self.matrices = nn.Parameter(matrices.contiguous().clone())
        self.left_vectors = torch.randn(len(matrices), 1, matrices.shape[1])

    def forward(self, x: Tensor) -> Tensor:
        with torch.no_grad():
            right_vectors = normalize(self.left_vectors @ self.matrices, dim=2)
            self.left_vectors = normalize(right_vectors @ self.matrices.mT, dim=2)
        norms = self.left_vectors @ self.matrices @ right_vectors.mT
        return x @ (self.matrices / norms.clamp(min=1))


class PlainExpertLayer(nn.Module):
    """Equally likely two-layer experts, each of which maps an equal, random part of the batch."""

    def __init__(self, dim: int, contraction_constant: float) -> None:
        super().__init__()
        width = max(32, 2 * dim)
        orthonormal = torch.linalg.qr(torch.randn(PLAIN_EXPERT_COUNT, width, dim)).Q
        if dim <= MAX_LOW_DIM:
            hidden_bias = 0.2 * torch.randn(PLAIN_EXPERT_COUNT, 1, width)
            output_bias = torch.randn(PLAIN_EXPERT_COUNT, 1, dim) / 2
            output_matrices = orthonormal / 2
        else:
            hidden_bias = torch.full((PLAIN_EXPERT_COUNT, 1, width), 0.5)
            output_bias = torch.randn(PLAIN_EXPERT_COUNT, 1, dim) / 5 - hidden_bias @ orthonormal
            output_matrices = orthonormal

        self.input_linear = SpectralNormLinear(orthonormal.mT)
        self.output_linear = SpectralNormLinear(output_matrices)
        self.hidden_bias = nn.Parameter(hidden_bias)
        self.output_bias = nn.Parameter(output_bias)
        self.contraction_constant = contraction_constant

    def forward(self, x: Tensor) -> Tensor:
        expert_inputs = x[torch.randperm(len(x))].unflatten(0, (PLAIN_EXPERT_COUNT, -1))
        hidden = (self.input_linear(expert_inputs) + self.hidden_bias).relu()
        return (self.output_bias + self.contraction_constant * self.output_linear(hidden)).flatten(0, 1)


def fit_plain_ifs(data: Tensor, seconds: float) -> Sampler:
    """Train spectrally normalized experts on the collage loss, with geomloss's Sinkhorn divergence."""
    dim = data.shape[1]
    is_low_dim = dim <= MAX_LOW_DIM
    layer_count = 1 if is_low_dim else 4
    layer_constant = PLAIN_CONTRACTION_CONSTANT ** (1 / layer_count)
    network = nn.Sequential(*[PlainExpertLayer(dim, layer_constant) for _ in range(layer_count)])
    divergence = SamplesLoss(blur=0.05 if is_low_dim else (dim / 8) ** 0.5, backend="tensorized")

    def compute_collage_loss() -> Tensor:
        inputs = _sample_batch(data, PLAIN_BATCH_SIZE)
        outputs = network(inputs)
        targets = inputs if is_low_dim else _sample_batch(data, PLAIN_BATCH_SIZE)
        return divergence(outputs, targets)

    @torch.no_grad()
    def sample(count: int) -> np.ndarray:
        padding = -count % PLAIN_EXPERT_COUNT  # the experts take equal parts
        states = torch.randn(count + padding, dim)
        for _ in range(PLAIN_BURN_IN_STEPS):
            states = network(states)
        return states[torch.randperm(len(states))[:count]].numpy()

    _minimize_loss(network, compute_collage_loss, learning_rate=0.02 if is_low_dim else 0.005, seconds=seconds)
    return sample


def fit_flow_matching(data: Tensor, seconds: float) -> Sampler:
    """Train a velocity field along straight paths from a Gaussian to the data. Sampling takes Euler steps."""
    dim = data.shape[1]
    width = 128 if dim <= MAX_LOW_DIM else 512
    network = nn.Sequential()
    for input_size, output_size in pairwise([dim + 1, width, width, width]):
        network.extend([nn.Linear(input_size, output_size), nn.SiLU()])
    network.append(nn.Linear(width, dim))

    def predict_velocity(x: Tensor, t: Tensor) -> Tensor:
        return network(torch.hstack([x, t.expand(len(x), 1)]))

    def compute_regression_loss() -> Tensor:
        end = _sample_batch(data, FLOW_BATCH_SIZE)
        start = torch.randn(FLOW_BATCH_SIZE, dim)
        t = torch.rand(FLOW_BATCH_SIZE, 1)
        velocity = end - start
        return (predict_velocity(start + t * velocity, t) - velocity).square().mean()

    @torch.no_grad()
    def sample(count: int) -> np.ndarray:
        x = torch.randn(count, dim)
        for t in (torch.arange(FLOW_EULER_STEPS) + 0.5) / FLOW_EULER_STEPS:
            x += predict_velocity(x, t) / FLOW_EULER_STEPS
        return x.numpy()

    _minimize_loss(network, compute_regression_loss, learning_rate=0.002, seconds=seconds)
    return sample


def fit_sklearn_mixture(data: Tensor, component_count: int) -> Sampler:
    """Fit scikit-learn's Gaussian mixture with full covariances, by at most 30 iterations of EM."""
    ridge = 1e-6 if data.shape[1] <= MAX_LOW_DIM else 1e-2
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # EM has seldom converged by then
        mixture = GaussianMixture(component_count, reg_covar=ridge, max_iter=30).fit(data.double().numpy())
    return lambda count: np.random.permutation(mixture.sample(count)[0])


def fit_torch_mixture(data: Tensor, component_count: int) -> Sampler:
    """Fit the same mixture as an experienced user would in torch: k-means, and then EM by matrix products.

    A Gaussian's log-density is linear in the sufficient statistics `(1, x, upper triangle of x xᵀ)`, so both the E step
    and the M step are one matrix product with them.
    """
    row_count, dim = data.shape
    ridge = 1e-5 if dim <= MAX_LOW_DIM else 1e-2
    upper_rows, upper_columns = torch.triu_indices(dim, dim)
    statistics = torch.hstack([torch.ones(row_count, 1), data, data[:, upper_rows] * data[:, upper_columns]])

    assignments = _run_kmeans(data, component_count)
    totals = statistics.new_zeros(component_count, statistics.shape[1]).index_add_(0, assignments, statistics)
    mixture = _estimate_mixture(totals, dim, ridge)
    for _ in range(EM_ITERATIONS - 1):
        coefficients = _compute_log_density_coefficients(mixture)
        totals = sum(
            threshold((chunk @ coefficients.T).softmax(1), MIN_RESPONSIBILITY, 0).T @ chunk
            for chunk in statistics.split(EM_CHUNK_SIZE)
        )
        mixture = _estimate_mixture(totals, dim, ridge)

    def sample(count: int) -> np.ndarray:
        sizes = torch.multinomial(mixture.weights, count, replacement=True).bincount(minlength=component_count)
        samples = [
            mean + torch.randn(size, dim).double() @ cholesky_factor.T
            for size, mean, cholesky_factor in zip(sizes.tolist(), mixture.means, mixture.cholesky_factors, strict=True)
        ]
        return torch.cat(samples)[torch.randperm(count)].float().numpy()

    return sample


def run_chaos_game(
    linear: np.ndarray, offset: np.ndarray, probabilities: np.ndarray, chain_count: int, step_count: int
) -> np.ndarray:
    """Run independent chains of the affine maps `x → linear[j] x + offset[j]`, vectorized in NumPy."""
    rng = np.random.default_rng(0)
    states = rng.normal(size=(chain_count, offset.shape[1]))
    for _ in range(step_count):
        map_indices = rng.choice(len(offset), chain_count, p=probabilities)
        states = np.einsum("nij,nj->ni", linear.take(map_indices, 0), states) + offset.take(map_indices, 0)
    return states


def _minimize_loss(
    network: nn.Module, compute_loss: Callable[[], Tensor], learning_rate: float, seconds: float
) -> None:
    """Run Adam for `seconds`, with a learning rate that decays linearly to zero."""
    optimizer = torch.optim.Adam(network.parameters(), betas=(0.9, 0.99), fused=True)
    deadline = time.perf_counter() + seconds
    while (remaining_seconds := deadline - time.perf_counter()) > 0:
        optimizer.param_groups[0]["lr"] = learning_rate * remaining_seconds / seconds
        compute_loss().backward()
        optimizer.step()
        optimizer.zero_grad()


def _sample_batch(data: Tensor, batch_size: int) -> Tensor:
    return data[torch.randint(len(data), (batch_size,))]


def _run_kmeans(data: Tensor, cluster_count: int) -> Tensor:
    """Return the cluster index of each row. The baselines share no code with ifsgen."""
    means = data[torch.randperm(len(data))[:cluster_count]]
    for _ in range(KMEANS_ITERATIONS):
        assignments = torch.cdist(data, means).argmin(1)
        sizes = assignments.bincount(minlength=cluster_count)[:, None]
        sums = torch.zeros_like(means).index_add_(0, assignments, data)
        means = torch.where(sizes > 0, sums / sizes, means)
    return assignments


def _estimate_mixture(totals: Tensor, dim: int, ridge: float) -> MixtureParameters:
    """Run the M step, from each component's sum of the sufficient statistics."""
    upper_rows, upper_columns = torch.triu_indices(dim, dim)
    weights = totals[:, 0].double() + 1e-6
    means, upper_moments = (totals[:, 1:] / weights[:, None]).split([dim, len(upper_rows)], 1)

    second_moments = upper_moments.new_zeros(len(totals), dim, dim)
    second_moments[:, upper_rows, upper_columns] = upper_moments
    second_moments[:, upper_columns, upper_rows] = upper_moments
    covariances = second_moments - means[:, :, None] * means[:, None] + ridge * torch.eye(dim)
    return MixtureParameters(weights, means, torch.linalg.cholesky(covariances))


def _compute_log_density_coefficients(mixture: MixtureParameters) -> Tensor:
    """Return the coefficients of the sufficient statistics in each component's weighted log-density."""
    weights, means, cholesky_factors = mixture
    dim = means.shape[1]
    upper_rows, upper_columns = torch.triu_indices(dim, dim)
    precisions = torch.cholesky_inverse(cholesky_factors)

    linear_terms = (precisions @ means[:, :, None])[..., 0]
    half_log_determinants = cholesky_factors.diagonal(dim1=1, dim2=2).log().sum(1)
    constant_terms = weights.log() - half_log_determinants - (linear_terms * means).sum(1) / 2
    # An entry above the diagonal also stands for its mirror image, so its factor is −1 instead of −½.
    quadratic_terms = (precisions * (torch.eye(dim) / 2 - 1))[:, upper_rows, upper_columns]
    return torch.hstack([constant_terms[:, None], linear_terms, quadratic_terms]).float()
