"""The initializer `train.start=search`, which recovers the few affine maps that generate a fractal.

`ifsgen.inverse` is imported inside the methods, so that the runs that do not search are spared its import time.
"""

from typing import Any

import numpy as np
import torch

from ifsgen.config import Config
from ifsgen.systems.affine import AffineMaps
from ifsgen.systems.words import extract_affine_maps
from ifsgen.training.initializers.base import Start, scale_time_limit
from ifsgen.training.task import Task

# The search samples the attractor, so it limits the contraction constant to this even with `contraction.mode=none`.
UNCONSTRAINED_TARGET = 0.9999
# The fraction of the time after the last step that the refinement may use. The final projection needs the remainder.
REFINEMENT_TIME_FRACTION = 0.9


def get_search_options(config: Config, seconds: float | None) -> dict[str, Any]:
    """Return the keyword arguments that the solvers in `ifsgen.inverse` share, with the time limit `seconds`."""
    target = UNCONSTRAINED_TARGET if config.contraction.mode == "none" else config.contraction.target
    return {"seed": config.seed, "seconds": seconds, "target": target}


class AffineSearch(Start):
    """An initializer that sets the experts to the result of an evolutionary search for affine maps.

    After the last training step it refines the maps again, which removes the error that noisy gradients leave.

    Raises:
        IfsgenError: If the last layer is not a mixture of `MlpExperts`.
    """

    time_fraction = 0.8
    finish_time_fraction = 0.1

    def __init__(self, task: Task) -> None:
        super().__init__(task)
        self.mixture, self.experts = task.get_mixture("train.start=search")

    def apply(self, seconds: float | None) -> None:
        from ifsgen.inverse import fit_maps_to_points

        options = get_search_options(self.task.config, seconds)
        self._set_maps(fit_maps_to_points(self._get_points(), self.experts.count, **options))

    def finish(self, seconds: float | None) -> None:
        """Refine the trained maps, if the whole block is an independent affine system."""
        from ifsgen.inverse import refine_maps

        tensor_maps = extract_affine_maps(self.task.block)
        if tensor_maps is None:
            return
        maps = AffineMaps(*(tensor.cpu().numpy() for tensor in tensor_maps))
        options = get_search_options(self.task.config, scale_time_limit(seconds, REFINEMENT_TIME_FRACTION))
        self._set_maps(refine_maps(self._get_points(), maps, **options))

    def _get_points(self) -> np.ndarray:
        return self.task.data.cpu().double().numpy()

    def _set_maps(self, maps: AffineMaps) -> None:
        self.experts.set_affine_maps(torch.tensor(maps.linear), torch.tensor(maps.offset))
        self.mixture.set_probabilities(torch.tensor(maps.probabilities))


class PrecomputedMaps(AffineSearch):
    """The variant of `AffineSearch` for a search that ran before the model was built, to find the number of maps.

    Args:
        task: The block and the data.
        maps: The result of the search, in latent coordinates.
        should_polish: Whether to refine the maps after training. It is false for maps that were fitted to an image,
            because the refinement fits a distribution, and an image shows only its support.
    """

    finish_time_fraction = 0.5  # The stage's time limit is only the small part of `train.seconds` that the search left.

    def __init__(self, task: Task, maps: AffineMaps, should_polish: bool) -> None:
        super().__init__(task)
        self.maps = maps
        self.should_polish = should_polish

    def apply(self, seconds: float | None) -> None:
        self._set_maps(self.maps)

    def finish(self, seconds: float | None) -> None:
        if self.should_polish:
            super().finish(seconds)
