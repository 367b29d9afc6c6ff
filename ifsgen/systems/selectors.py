"""Selector kernels: the gates of a mixture of experts, and the sampling routines that all selectors share."""

import torch
from torch import Tensor, nn

from ifsgen.systems.norms import compute_diameter

# The logit of a component with zero weight. It is finite, because a certificate requires finite weights.
MIN_LOGIT = -30
# The floor on log-probabilities before `exp`. It prevents float32 denormals, which are slow.
MIN_LOG_PROB = -80
# Half the spacing of float32 uniform samples. Clamping by it keeps the logit of a zero sample finite.
LOGIT_EPSILON = 2**-25


def select_categorical(log_probs: Tensor, uniform: Tensor) -> tuple[Tensor, Tensor]:
    """Convert uniform samples to categorical samples by inverting the CDF along the last axis of `log_probs`.

    Args:
        log_probs: Of shape `(..., category_count)`, or `(category_count,)` if all samples share one distribution. A
            shared distribution is accumulated in float64, so that rare categories keep their exact probabilities.
        uniform: Samples in `[0, 1)`, of shape `(...)`.

    Returns:
        The selected indices and their differentiable log-probabilities, each with the shape of `uniform`.
    """
    if log_probs.ndim == 1:
        cdf = log_probs.detach().double().exp().cumsum(0)
        indices = torch.searchsorted(cdf[:-1] / cdf[-1], uniform, right=True)
        return indices, log_probs.index_select(0, indices)

    cdf = log_probs.detach().clamp(min=MIN_LOG_PROB).exp_().cumsum_(-1)
    thresholds = (uniform[..., None] * cdf[..., -1:]).to(cdf)
    indices = torch.searchsorted(cdf, thresholds).clamp_(max=log_probs.shape[-1] - 1)
    return indices[..., 0], log_probs.gather(-1, indices)[..., 0]


def sample_uniform(generator: torch.Generator, *shape: int) -> Tensor:
    """Sample from the uniform distribution on `[0, 1)`, in float64 on the device of `generator`."""
    return torch.rand(shape, generator=generator, device=generator.device, dtype=torch.float64)


def sample_logistic(generator: torch.Generator, *shape: int) -> Tensor:
    """Sample from the standard logistic distribution, in float32 on the device of `generator`."""
    return torch.rand(shape, generator=generator, device=generator.device).logit_(LOGIT_EPSILON)


class Gate(nn.Module):
    """A map from states of shape `(n, dim)` to the logits of `count` experts.

    The logits have the shape `(n, count)`, or `(count,)` if they do not depend on the states.
    """

    def compute_sensitivity(self) -> Tensor:
        """Compute `L_p`, such that the total variation between `p(· | x)` and `p(· | y)` is at most `L_p ‖x − y‖`."""
        raise NotImplementedError

    def shrink(self, factor: float) -> None:
        """Scale weights in place, so that the logits at `x` become the current logits at `factor · x`."""
        raise NotImplementedError


class ConstantGate(Gate):
    """Learned logits that do not depend on the state."""

    def __init__(self, count: int) -> None:
        super().__init__()
        self.bias = nn.Parameter(torch.zeros(count))

    def forward(self, x: Tensor) -> Tensor:
        return self.bias

    def shrink(self, factor: float) -> None:
        """Do nothing, because no weight multiplies the state."""


class LinearGate(Gate):
    """The logits `Gx + bias`, for which `L_p = max_jk ‖G_j − G_k‖ / 4`."""

    def __init__(self, dim: int, count: int) -> None:
        super().__init__()
        self.bias = nn.Parameter(torch.zeros(count))
        self.weight = nn.Parameter(0.01 / dim**0.5 * torch.randn(count, dim))

    def forward(self, x: Tensor) -> Tensor:
        return torch.addmm(self.bias, x, self.weight.T)

    def compute_sensitivity(self) -> Tensor:
        return compute_diameter(self.weight) / 4

    def shrink(self, factor: float) -> None:
        self.weight.mul_(factor)
