"""The contraction constants that Gaussian noise proves, whatever the layers after the noise compute."""

import math
from statistics import NormalDist
from typing import NamedTuple

from ifsgen.systems.certificate import ROUNDING_MARGIN


class GaussianNoise(NamedTuple):
    """The step `x → ρ P(x) + σ g`, where `σ² = 1 − ρ²` and `g` is standard Gaussian.

    The outputs for two inputs `x` and `y` are Gaussians at the total variation distance
    `2Φ(ρ‖P(x) − P(y)‖ / 2σ) − 1`, where `Φ` is the standard normal CDF. No later layer can increase that distance.

    Attributes:
        autoregressive_coefficient: `ρ`, in `[0, 1)`.
        radius: The radius `R` of the ball that `P` projects onto. It may be infinite.
    """

    autoregressive_coefficient: float
    radius: float

    @property
    def signal_to_noise_ratio(self) -> float:
        """`ρ / σ`."""
        return self.autoregressive_coefficient / math.sqrt(1 - self.autoregressive_coefficient**2)

    def compute_total_variation_constant(self) -> float:
        """Compute `τ = 2Φ(ρR/σ) − 1`, the maximum total variation distance between the outputs for two inputs."""
        if self.autoregressive_coefficient == 0:
            return 0.0
        return math.erf(self.signal_to_noise_ratio * self.radius / math.sqrt(2)) * (1 + ROUNDING_MARGIN)

    def compute_wasserstein_constant(self, output_radius: float) -> float:
        """Compute the constant in `W₁`, `2 · output_radius · ρ / (σ √(2π))`, for final outputs inside that radius.

        It is the diameter of the output ball times the slope of the total variation distance in `‖x − y‖` at 0.
        """
        return 2 * output_radius * self.signal_to_noise_ratio / math.sqrt(2 * math.pi) * (1 + ROUNDING_MARGIN)

    def solve_autoregressive_coefficient(self, total_variation_constant: float) -> float:
        """Return the `ρ` for which `τ` equals `total_variation_constant` at this `radius`."""
        signal_to_noise_ratio = NormalDist().inv_cdf((1 + total_variation_constant) / 2) / self.radius
        return signal_to_noise_ratio / math.hypot(1, signal_to_noise_ratio)
