"""`check`: compare a model's data with the network φ_k of its maps, and its attractor with a known system's."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ifsgen.api.model import Model
from ifsgen.constructor.catalog import SystemLike
from ifsgen.errors import IfsgenError
from ifsgen.evaluation.check import Check
from ifsgen.evaluation.data_check import DataCheck
from ifsgen.modalities.base import CheckOptions
from ifsgen.report.fractals import draw_checks
from ifsgen.runtime.storage import RunDirectory, write_atomically

RESULT_FILE = "check.json"
PLOT_FILE = "check.png"
NETWORK_FILE = "phi.safetensors"
NETWORK_MAPS_FILE = "phi.yaml"


@dataclass
class ModelCheck:
    """The result of `ifsgen.check`.

    Attributes:
        data: The check of the data against the learned maps, whose network is `data.phi`. `None` if it was not run.
        known: The check of the model's attractor against the known system. `None` if there was no such system.
    """

    data: DataCheck | None
    known: Check | None

    @property
    def _checks(self) -> list[Check | DataCheck]:
        return [result for result in (self.data, self.known) if result]

    @property
    def passed(self) -> bool:
        """Whether all checks passed."""
        return all(result.passed for result in self._checks)

    @property
    def conclusive(self) -> bool:
        """Whether all checks passed, or one of them failed conclusively."""
        return self.passed or any(result.conclusive and not result.passed for result in self._checks)

    @property
    def verdict(self) -> str:
        """One line for each check."""
        return "\n".join(result.verdict for result in self._checks)

    def to_json(self) -> dict[str, Any]:
        """Return the contents of `check.json`."""
        return {
            **(self.known.to_json() if self.known else {}),
            "passed": self.passed,
            "conclusive": self.conclusive,
            "verdict": self.verdict,
            "data": self.data.to_json() if self.data else None,
        }

    def save(self, path: str | Path) -> list[str]:
        """Write `check.json`, `check.png` and any φ_k of the learned maps to the directory `path`.

        Returns:
            The names of the files.
        """
        directory = RunDirectory(path)
        with directory.acquire_lock():
            return self.write_files(directory)

    def write_files(self, directory: RunDirectory) -> list[str]:
        """Do the work of `save`, for a caller that holds the lock of `directory`."""
        if self.data and self.data.phi and directory.has_file("construct.json"):
            raise IfsgenError(
                f"{directory.path} holds a construction, whose {NETWORK_FILE} would be overwritten; move it elsewhere."
            )

        directory.write_json(RESULT_FILE, self.to_json())
        with write_atomically(directory.path / PLOT_FILE) as plot_path:
            draw_checks(self._checks, plot_path)
        if not (self.data and self.data.phi):
            return [RESULT_FILE, PLOT_FILE]

        with (
            write_atomically(directory.path / NETWORK_FILE) as network_path,
            write_atomically(directory.path / NETWORK_MAPS_FILE) as maps_path,
        ):
            self.data.phi.save(network_path)
            self.data.maps.save(maps_path)
        return [RESULT_FILE, PLOT_FILE, NETWORK_FILE, NETWORK_MAPS_FILE]


def check(
    model: Model,
    system: SystemLike | None = None,
    *,
    n: int = 100_000,
    k: int | None = None,
    tolerance: float | None = None,
    seed: int | None = None,
    align: bool | None = None,
) -> ModelCheck:
    """Check a model with the ReLU network φ_k, as `docs/checks.md` describes.

    Args:
        model: A model of points or of a fractal image.
        system: A known system to compare the attractor with. The default is that of `data=fractal`. Without one, or
            with `"learned"`, the data is checked against the learned maps. The fractal image of an affine model is
            always checked against them.
        n: The number of samples, and the maximum number of data points to test.
        k: The level of the network. The default is 4, or the deepest level that float64 supports.
        tolerance: The maximum distance of a point from the attractor, in the data's units.
        seed: The default is the run's seed.
        align: Whether to first estimate the transformation from the coordinates of `system` to those of the data.
            The default is to do so only for a fractal image.

    >>> import ifsgen
    >>> points = ifsgen.constructor.resolve("cantor").sample(1000)
    >>> model = ifsgen.fit(points, model={"name": "affine", "experts": 2}, train={"steps": 0})
    >>> result = ifsgen.check(model)
    >>> result.passed, (result.data.phi([0.5]) >= 0).tolist()
    (True, [False])
    """
    options = CheckOptions(n, k, tolerance, seed, align)
    return ModelCheck(*model.modality.check_attractor(model.sampler, system, options))
