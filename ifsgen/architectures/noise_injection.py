"""`mixing`: the layer that injects noise, and so gives a model its variety and its certificate."""

import math
from dataclasses import dataclass
from typing import Annotated, Any

from ifsgen.architectures.base import Architecture, ModelContext
from ifsgen.architectures.options import Radius, require_weight_memory, to_optional_radius
from ifsgen.config import validate_range
from ifsgen.runtime.registry import Range
from ifsgen.systems import Block, NoiseInjection
from ifsgen.systems.gaussian_noise import GaussianNoise

# A larger autoregressive coefficient neither helps nor harms the samples, and it lengthens the burn-in.
DEFAULT_COEFFICIENT = 0.1
# The default is lowered at most this far to obtain a Wasserstein certificate.
MIN_DEFAULT_COEFFICIENT = 0.05
MAX_CODEBOOK_SIZE = 2**22


@dataclass(kw_only=True)
class NoiseInjectionArchitecture(Architecture):
    """The layer `x → ρ P(x) + √(1 − ρ²) g`, where `g` is noise and `P` projects onto a ball.

    Attributes:
        codes: 0 for Gaussian `g`. Saved runs may hold the size of a fixed codebook from which `g` is drawn.
        memory: The autoregressive coefficient `ρ`.
        radius: The radius of the ball of `P`.
    """

    codes: int = 0
    memory: Annotated[float, Range(0, 0.9999)]
    radius: Radius

    injects_noise = True

    @classmethod
    def get_default_options(cls, context: ModelContext) -> dict[str, Any]:
        return {"memory": _choose_coefficient(context), "radius": 1 + context.statistics.dim**0.5}

    def build(self, dim: int) -> Block:
        validate_range("model.codes", self.codes or None, dim + 1, MAX_CODEBOOK_SIZE)
        require_weight_memory(self.codes * dim)
        return NoiseInjection(dim, self.codes, self.memory, to_optional_radius(self.radius))

    @property
    def adds_gaussian_noise(self) -> bool:
        return self.codes == 0


def _choose_coefficient(context: ModelContext) -> float:
    """Return the default `ρ`, lowered a little if that makes the noise certify the target constant in W₁.

    An independent mixture needs no such help, as its Lipschitz bound certifies it.
    """
    if context.output_radius is None or context.is_noise_then_mixture:
        return DEFAULT_COEFFICIENT

    # The constant is nearly proportional to ρ. The factor of 0.98 is a margin for the difference.
    constant = GaussianNoise(DEFAULT_COEFFICIENT, math.inf).compute_wasserstein_constant(context.output_radius)
    certified_coefficient = 0.98 * DEFAULT_COEFFICIENT * context.config.contraction.target / constant
    if MIN_DEFAULT_COEFFICIENT <= certified_coefficient < DEFAULT_COEFFICIENT:
        return math.floor(1000 * certified_coefficient) / 1000
    return DEFAULT_COEFFICIENT
