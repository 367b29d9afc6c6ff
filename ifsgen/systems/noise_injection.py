"""Noise injection: the layer `mixing`, which gives a cascade its sample diversity and makes it contractive."""

import math

import torch
from torch import Tensor

from ifsgen.systems.block import Block, Step
from ifsgen.systems.gaussian_noise import GaussianNoise
from ifsgen.systems.norms import project_onto_ball
from ifsgen.systems.stored_names import set_stored_names


class NoiseInjection(Block):
    """The AR(1) step `x → ρ P(x) + √(1 − ρ²) g`, where the noise `g` has zero mean and identity covariance.

    It preserves the mean and covariance of whitened data, and its contraction constant is `ρ`.

    Args:
        dim: The size of a state.
        codebook_size: 0 for standard Gaussian `g`. Otherwise `g` is sampled from this many fixed vectors, so the
            branches are finite and there is no noise certificate.
        autoregressive_coefficient: `ρ`, which is the setting `model.memory`.
        radius: The radius of the ball that `P` projects onto, which limits the effect of an outlying state on the
            next state. If it is None, `P` is the identity.
    """

    codebook: Tensor | None
    autoregressive_coefficient: Tensor

    def __init__(
        self, dim: int, codebook_size: int, autoregressive_coefficient: float, radius: float | None = None
    ) -> None:
        super().__init__(dim)
        self.radius = radius
        self.register_buffer("codebook", _whiten_rows(torch.randn(codebook_size, dim)) if codebook_size else None)
        self.register_buffer("autoregressive_coefficient", torch.tensor(float(autoregressive_coefficient)))
        set_stored_names(self, codebook="codes", autoregressive_coefficient="memory")

    def noise(self, n: int, generator: torch.Generator) -> Tensor:
        """Sample Gaussian vectors of shape `(n, dim)`, or codebook indices of shape `(n,)`."""
        if self.codebook is None:
            return torch.randn(n, self.dim, generator=generator, device=generator.device)
        return torch.randint(len(self.codebook), (n,), generator=generator, device=generator.device)

    def step(self, x: Tensor, noise: Tensor) -> Step:
        noise_vectors = noise.to(x) if self.codebook is None else self.codebook.index_select(0, noise)
        state = noise_vectors * self._compute_noise_std()
        state.addcmul_(project_onto_ball(x, self.radius), self.autoregressive_coefficient)
        return Step(state, noise, x.new_zeros(len(x)))

    def mean_step(self, x: Tensor) -> Tensor:
        scaled_state = self.autoregressive_coefficient * project_onto_ball(x, self.radius)
        if self.codebook is None:
            return scaled_state
        return scaled_state + self._compute_noise_std() * self.codebook.mean(0)

    def get_autoregressive_coefficient(self) -> float:
        return abs(float(self.autoregressive_coefficient))

    def get_gaussian_noise(self) -> GaussianNoise | None:
        """Return the parameters of the noise certificate, or None if the noise comes from a codebook."""
        if self.codebook is not None:
            return None
        return GaussianNoise(self.get_autoregressive_coefficient(), self.radius or math.inf)

    def constant(self, order: int) -> Tensor:
        return self.autoregressive_coefficient.abs()

    def shrink(self, factor: float) -> None:
        self.autoregressive_coefficient.mul_(factor)

    def _compute_noise_std(self) -> Tensor:
        return (1 - self.autoregressive_coefficient**2).sqrt()


def _whiten_rows(rows: Tensor) -> Tensor:
    """Transform `rows` so that they have exactly zero mean and identity covariance."""
    left_vectors, _, right_vectors = torch.linalg.svd(rows - rows.mean(0), full_matrices=False)
    return len(rows) ** 0.5 * left_vectors @ right_vectors
