"""The results of the `construct` command: φ_k if the system has one, and samples of the attractor."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from ifsgen.constructor import nice_sets
from ifsgen.constructor.affine import AffineSystem
from ifsgen.constructor.build import plan
from ifsgen.constructor.dimension import similarity_dimension
from ifsgen.constructor.invariant_polytopes import NoIndicatorError
from ifsgen.constructor.network import Indicator
from ifsgen.constructor.polytope import Polytope

SAMPLE_COUNT = 50_000  # enough for a plot of the attractor
MAX_TESTED_SAMPLES = 10_000  # measures the acceptance rate to within 1%


@dataclass(frozen=True, eq=False)
class Construction:
    """The result of `build_construction`.

    Attributes:
        system: The maps, lifted if that was requested and possible.
        k: The level.
        network: φ_k, or None if the system has none.
        failure_reason: Why `network` is None.
        parts: The polytopes of C₀, whose images may overlap if `network` is None; None if no invariant set was found.
        samples: Points of the attractor, of shape `(sample_count, dimension)`.
    """

    system: AffineSystem
    k: int
    network: Indicator | None
    failure_reason: str | None
    parts: list[Polytope] | None
    samples: np.ndarray

    def describe_system(self) -> dict[str, Any]:
        """Return the entries of `construct.json` that do not require a network."""
        return {
            "system": self.system.name,
            "dimension": self.system.dimension,
            "maps": self.system.map_count,
            "k": self.k,
            "similarity_dimension": similarity_dimension(self.system),
            "reason": self.failure_reason,
        }

    def describe_network(self) -> dict[str, Any]:
        """Return the entries of `construct.json` that describe the network, or none if there is no network."""
        if self.network is None:
            return {}
        is_accepted = self.network(self.samples[:MAX_TESTED_SAMPLES]).numpy() >= 0
        return {
            "recurrent": self.network.recurrent,
            "width": self.network.width,
            "depth": self.network.depth,
            "parameters": sum(parameter.numel() for parameter in self.network.parameters()),
            "accepted_of_true_samples": float(is_accepted.mean()),
            **self.network.facts,
        }


def build_construction(system: AffineSystem, k: int, *, recurrent: bool, delta: float, lift: bool) -> Construction:
    """Build φ_k as `indicator` does, with the same arguments, but record a `NoIndicatorError` instead of raising it."""
    network = None
    failure_reason = None
    parts = None
    try:
        if lift:
            system = nice_sets.lift(system)
        network_plan = plan(system, delta)
        network = network_plan.network(k, recurrent)
        parts = network_plan.nice.parts
    except NoIndicatorError as error:
        failure_reason = str(error)
        with suppress(NoIndicatorError):
            parts = nice_sets.base_set(system)

    # The cost of a sample is quadratic in the dimension.
    samples = system.sample(SAMPLE_COUNT // max(1, system.dimension // 4) ** 2)
    return Construction(system, k, network, failure_reason, parts, samples)
