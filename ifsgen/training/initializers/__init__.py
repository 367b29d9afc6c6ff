"""Initializers, which set a block's weights before the first training step. The setting `train.start` selects one.

- `base`: `Start`, the class that every initializer extends. By itself it is `train.start=random`.
- `moment_matching`: `train.start=moments` gives each expert the mean and covariance of one cluster of the data.
- `distillation`: `train.start=distilled` regresses a deep network on the same kind of Gaussian mixture.
- `mixture_fit`: the clustering and the input statistics that those two share.
- `affine_search`: `train.start=search` recovers the affine maps of a fractal with `ifsgen.inverse`.
- `best_of`: `train.start=best` trains briefly from several initializers, and keeps the best result.
- `saved_run`: `train.start=run` loads the weights of a finished run.
"""

from ifsgen.runtime.registry import Registry
from ifsgen.training.initializers.affine_search import AffineSearch
from ifsgen.training.initializers.base import Start
from ifsgen.training.initializers.best_of import BestOf
from ifsgen.training.initializers.distillation import Distillation
from ifsgen.training.initializers.moment_matching import MomentMatching
from ifsgen.training.initializers.saved_run import SavedRun
from ifsgen.training.task import Task

__all__ = ["INITIALIZERS", "Start"]


def _create_best_of(task: Task, *, of: list[str], steps: int = 250) -> Start:
    """Create the initializer that tries each initializer named in `of` for `steps` training steps."""
    return BestOf(task, [INITIALIZERS[name](task) for name in of], steps)


INITIALIZERS: Registry[Start] = Registry(
    "train.start",
    "start",
    {
        "random": Start,
        "moments": MomentMatching,
        "distilled": Distillation,
        "search": AffineSearch,
        "best": _create_best_of,
        "run": SavedRun,
    },
)
