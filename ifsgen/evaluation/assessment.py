"""All results about a model that was trained on samples, as its report and `bound.json` present them."""

from dataclasses import asdict, dataclass
from typing import Any, NamedTuple, Self

from ifsgen.evaluation import verdict
from ifsgen.evaluation.bounds.model_error import Bound
from ifsgen.evaluation.metrics.error_attribution import ErrorAttribution
from ifsgen.evaluation.metrics.quality import Quality
from ifsgen.evaluation.metrics.recursion import Recursion
from ifsgen.evaluation.metrics.tables import TableScores
from ifsgen.latent.points import NOT_ROUNDED, PointSpace
from ifsgen.latent.space import Space
from ifsgen.systems.dynamics import Dynamics

BEFORE_DECODING = "on the latents before decoding rounds them or mirrors their signs"


class Units(NamedTuple):
    """The space and the units in which distances are measured.

    Attributes:
        space: A description of the latent space, such as "the autoencoder's 32 whitened latents".
        length: The length of one latent unit in the data's units, or None if it depends on the direction.
        points: The number of points in one state of the system.
        is_decoding_isometric: Whether decoding only multiplies distances by `length`. Otherwise a distance between
            distributions of latents can be larger or smaller than the distance between the decoded distributions.
    """

    space: str
    length: float | None
    points: int
    is_decoding_isometric: bool = False

    @classmethod
    def from_space(cls, space: Space, points_per_state: int) -> Self:
        """Describe the distances between states that consist of `points_per_state` latents of `space`."""
        return cls(space.description, space.unit, points_per_state, _is_decoding_isometric(space))

    @property
    def space_description(self) -> str:
        """The space of the kernel distance."""
        return self._qualify(self.space)

    @property
    def point_description(self) -> str:
        """The units of a distance between points. Reports use the data's units if `length` is known."""
        return "in the data's units" if self.length else f"in units of {self.space}"

    @property
    def state_description(self) -> str:
        """The units of a distance between distributions of states."""
        description = self._qualify(self.point_description)
        return description if self.points == 1 else f"between contexts of {self.points} points, {description}"

    def to_json(self) -> dict[str, Any]:
        """Return the keys `space` and `unit` of `bound.json`."""
        description = self.space
        if self.length:
            description = f"{description}, in units of {self.length:.6g}"
        if self.points != 1:
            description = f"contexts of {self.points} points of {description}"
        return {"space": self._qualify(description), "unit": self.length}

    def _qualify(self, description: str) -> str:
        """Append `BEFORE_DECODING` if a distance in the data's units is not the distance of the decoded samples."""
        if self.length and not self.is_decoding_isometric:
            return f"{description}, {BEFORE_DECODING}"
        return description


def _is_decoding_isometric(space: Space) -> bool:
    """Return whether `space` has a unit, and neither it nor the dtypes of its columns alter the unwhitened values."""
    if space.unit is None:
        return False
    if isinstance(space, PointSpace) and (space.signs.any() or (space.decimals != NOT_ROUNDED).any()):
        return False
    if space.schema is None or not space.schema.is_frame:
        return True
    return all(column.decimals is None and "int" not in column.dtype.lower() for column in space.schema.columns)


@dataclass(frozen=True)
class Assessment:
    """The result of `ifsgen.write_report`. Distances are in latent units.

    Attributes:
        bound: The certificate and the confidence bounds.
        units: The space and the units of the distances.
        burn_in: The number of steps of the scored samples, or None if the chains diverge.
        quality: Precision, recall and near copies, or None if the chains diverge.
        recursion: The autocorrelation and the scores after 1, 2, 4, … steps, or None if the chains diverge.
        dynamics: Estimates from pilot chains, for a model without a certificate.
        reconstruction: For images, the autoencoder's mean squared error on held-out pixels in `[0, 1]`.
        variance_lost: That error as a fraction of the pixels' variance.
        frechet: For images, the Fréchet distances on `report.features`, if that is set.
        table: For a table, the scores of decoded rows.
        limit: For images, whether the autoencoder or the IFS has the larger error.
    """

    bound: Bound
    units: Units
    burn_in: int | None
    quality: Quality | None
    recursion: Recursion | None
    dynamics: Dynamics | None
    reconstruction: float | None
    variance_lost: float | None
    frechet: dict[str, Any] | None
    table: TableScores | None = None
    limit: ErrorAttribution | None = None

    @property
    def autocorrelation(self) -> list[float] | None:
        """The autocorrelation of the latent state at the lags 1, 2, 4, …, or None if it is undefined."""
        return self.recursion.autocorrelation if self.recursion else None

    def to_json(self) -> dict[str, Any]:
        """Return the contents of `bound.json`."""
        estimates = {name: value for name, value in asdict(self).items() if name not in ("bound", "units")}
        estimates["autocorrelation"] = estimates["recursion"].pop("autocorrelation") if self.recursion else None
        return self.bound.to_json() | self.units.to_json() | estimates | {"verdict": self.verdict()}

    def verdict(self) -> list[str]:
        """Summarize the results in five lines, or in two if the chains diverge.

        The lines cover sample quality, copying, the certificate, the kernel bounds and the Wasserstein bounds.
        """
        certificate_line = verdict.describe_convergence(self.bound, self.dynamics, self.recursion, self.burn_in)
        if self.quality is None:
            return [verdict.DIVERGENCE, certificate_line]

        if self.table:
            quality_line = verdict.describe_table_quality(self.table, self.bound)
        else:
            quality_line = verdict.describe_sample_quality(self.quality, self.bound, self.limit, self.frechet)
        return [
            quality_line,
            verdict.describe_copying(self.quality, self.table),
            certificate_line,
            verdict.describe_kernel_bounds(self.bound, self.units.space_description),
            verdict.describe_wasserstein_bounds(
                self.bound, self.units.state_description, self.units.length or 1, is_table=self.table is not None
            ),
        ]
