"""Wide states: a block steps the leading principal coordinates, and a factor model samples the trailing ones."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ifsgen.systems.block import Block, Step
from ifsgen.systems.certificate import WASSERSTEIN, Certificate, NoBoundError, get_constant
from ifsgen.systems.gaussian_noise import GaussianNoise
from ifsgen.systems.mixture import MixtureBlock, count_components, get_component_logits
from ifsgen.systems.norms import compute_spectral_norm, project_onto_ball
from ifsgen.systems.stored_names import set_stored_names


class ConditionalFactorModel(nn.Module):
    """The distribution of the trailing coordinates, given the leading coordinates `z` and a mixture component `k`:

        means_k + z slopes_k + s (g factors_k + noise_stds_k ⊙ g′),

    projected onto the ball of `radius`. `g` and `g′` are standard Gaussian, and the scale `s` is log-normal with
    `E[s²] = 1`. `ifsgen.training.factor_model` fits the buffers in closed form.

    Args:
        leading_dim: The size of `z`.
        trailing_dim: The number of trailing coordinates.
        component_count: The number of components.
        rank: The number of factors per component.
        span: The slopes and the factors affect only the first `span` trailing coordinates.
    """

    means: Tensor  # (component_count, trailing_dim)
    loadings: Tensor  # (component_count, leading_dim + rank, span): the rows of the slopes, then those of the factors.
    noise_stds: Tensor  # (component_count, trailing_dim)
    log_scale_std: Tensor  # (component_count, 1): the standard deviation of log s.
    radius: Tensor

    def __init__(self, leading_dim: int, trailing_dim: int, component_count: int, rank: int, span: int) -> None:
        super().__init__()
        self.leading_dim = leading_dim
        self.trailing_dim = trailing_dim
        self.component_count = component_count
        self.rank = rank
        self.span = min(span, trailing_dim)

        self.register_buffer("means", torch.zeros(component_count, trailing_dim))
        self.register_buffer("loadings", torch.zeros(component_count, leading_dim + rank, self.span))
        self.register_buffer("noise_stds", torch.ones(component_count, trailing_dim))
        self.register_buffer("log_scale_std", torch.zeros(component_count, 1))
        self.register_buffer("radius", torch.tensor(2 * trailing_dim**0.5))
        set_stored_names(self, loadings="maps", noise_stds="spreads", log_scale_std="unevenness")

    @property
    def noise_dim(self) -> int:
        """The number of standard Gaussian values per sample: one for `s`, then `g`, then `g′`."""
        return 1 + self.rank + self.trailing_dim

    def forward(self, leading: Tensor, component_indices: Tensor, noise: Tensor) -> Tensor:
        """Compute the trailing coordinates, of shape `(n, trailing_dim)`.

        Args:
            leading: `z`, of shape `(n, leading_dim)`.
            component_indices: `k`, of shape `(n,)`.
            noise: Standard Gaussian values, of shape `(n, noise_dim)`.
        """
        scale_noise, factor_noise, independent_noise = noise.split([1, self.rank, self.trailing_dim], 1)
        log_scale_std = self.log_scale_std.index_select(0, component_indices)
        scale = (log_scale_std * (scale_noise - log_scale_std)).exp()

        trailing = self.means.index_select(0, component_indices)
        trailing.addcmul_(self.noise_stds.index_select(0, component_indices), scale * independent_noise)

        # `embedding_bag` computes `coefficients[i] @ loadings[k_i]` without copying a matrix for each point.
        row_count = self.loadings.shape[1]
        row_indices = component_indices[:, None] * row_count + torch.arange(row_count, device=leading.device)
        coefficients = torch.cat([leading, scale * factor_noise], 1)
        trailing[:, : self.span] += F.embedding_bag(
            row_indices, self.loadings.flatten(0, 1), mode="sum", per_sample_weights=coefficients
        )
        return project_onto_ball(trailing, float(self.radius))

    def compute_lipschitz_bound(self) -> Tensor:
        """Compute `√(1 + max_k ‖slopes_k‖²)`, which bounds the map `z → (z, trailing)` for fixed `k` and noise."""
        slopes = self.loadings[:, : self.leading_dim]
        return (1 + compute_spectral_norm(slopes).max() ** 2).sqrt()


class PrincipalSubspaceBlock(Block):
    """A block whose `block` steps the leading coordinates, after which a factor model samples the trailing ones.

    The factor model is conditioned on the new leading coordinates and, if that preserves the certificate, on the
    component that `block` sampled. The certificate covers the whole state; `docs/theory.md` derives it.

    Args:
        block: The block that acts on the first `block.dim` coordinates.
        dim: The size of the whole state.
        rank: The number of factors per component.
        span: The number of trailing coordinates that slopes and factors affect.
        noisy: Whether to sample the factor model's noise. Otherwise that noise is zero.
    """

    def __init__(self, block: Block, dim: int, rank: int, span: int, noisy: bool = True) -> None:
        super().__init__(dim)
        self.block = block
        self.is_noisy = noisy
        self.orders = block.orders

        # The Lipschitz certificate needs coupled chains to sample the same component, which they do only if the
        # selector ignores the state. The noise certificate holds for any selector.
        is_independent = get_component_logits(block) is not None
        has_noise_certificate = bool(block.get_output_radius() and block.get_noise_certificates())
        component_count = count_components(block) if is_independent or has_noise_certificate else 1
        self.is_place_dependent = component_count > 1 and not is_independent

        self.factor_model = ConditionalFactorModel(block.dim, dim - block.dim, component_count, rank, span)
        set_stored_names(self, factor_model="rest")

    def noise(self, n: int, generator: torch.Generator) -> tuple[Any, Tensor]:
        block_noise = self.block.noise(n, generator)
        trailing_noise = torch.randn(n, self.factor_model.noise_dim, generator=generator, device=generator.device)
        if not self.is_noisy:
            trailing_noise.zero_()
        return block_noise, trailing_noise

    def step(self, x: Tensor, noise: tuple[Any, Tensor]) -> Step:
        block_noise, trailing_noise = noise
        leading, branch, log_prob = self.block.step(x[:, : self.block.dim], block_noise)

        if self.factor_model.component_count > 1:
            assert isinstance(self.block, MixtureBlock)
            component_indices = self.block.get_component_indices(branch)
        else:
            component_indices = leading.new_zeros(len(leading), dtype=torch.long)

        trailing = self.factor_model(leading, component_indices, trailing_noise.to(leading))
        return Step(torch.cat([leading, trailing], 1), branch, log_prob)

    def get_core(self) -> Block:
        return self.block

    def get_branch_indices(self, branch: Any) -> Tensor | None:
        return self.block.get_branch_indices(branch)

    def get_autoregressive_coefficient(self) -> float | None:
        return self.block.get_autoregressive_coefficient()

    def get_input_noise(self) -> GaussianNoise | None:
        return self.block.get_input_noise()

    def get_output_radius(self) -> float | None:
        leading_radius = self.block.get_output_radius()
        if leading_radius is None:
            return None
        return math.hypot(leading_radius, float(self.factor_model.radius))

    def constant(self, order: int) -> Tensor:
        if self.is_place_dependent:
            raise NoBoundError("the trailing coordinates depend on a component that a state-dependent gate selects")
        return self.block.constant(order) * self.factor_model.compute_lipschitz_bound()

    def least_constant(self) -> float:
        min_constant = self.block.least_constant()
        if min_constant == 0:  # This common case needs no eigenvalues.
            return 0.0
        return min_constant * float(self.factor_model.compute_lipschitz_bound())

    def shrink(self, factor: float) -> None:
        self.block.shrink(factor)

    def get_noise_certificates(self, order: int | None = None) -> list[Certificate]:
        leading_radius = self.block.get_output_radius()
        if leading_radius is None:
            return []

        # The constant in W₁ is proportional to the output radius. The constant in total variation is unaffected.
        radius_ratio = math.hypot(1, float(self.factor_model.radius) / leading_radius)
        return [
            replace(certificate, constant=radius_ratio * get_constant(certificate))
            if certificate.metric == WASSERSTEIN
            else certificate
            for certificate in self.block.get_noise_certificates(order)
        ]
