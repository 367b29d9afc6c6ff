"""Objectives: estimators of the collage error, which the setting `loss` selects.

- `base`: `Objective`, the class that every objective extends.
- `sinkhorn`: `loss=sinkhorn`, the Sinkhorn divergence between two batches. It is the simplest.
- `batches`: `loss=batches`, the minibatch energy distance, which supports any block.
- `experts`: `loss=experts`, the same distance between each expert and its own cluster of the data.
- `estimators`: the definition of that distance, the choice of its ε, and the splitting of large batches.

The default, `loss=debiased`, is replaced by `batches` or `experts` when the configuration is resolved.
"""

from ifsgen.runtime.registry import Registry
from ifsgen.training.objectives.base import Objective
from ifsgen.training.objectives.batches import BatchEnergyDistance
from ifsgen.training.objectives.experts import PerExpertEnergyDistance
from ifsgen.training.objectives.sinkhorn import SinkhornDivergence

__all__ = ["OBJECTIVES", "Objective"]

OBJECTIVES: Registry[Objective] = Registry(
    "loss",
    "objective",
    {"batches": BatchEnergyDistance, "experts": PerExpertEnergyDistance, "sinkhorn": SinkhornDivergence},
    reserved=["debiased"],
)
