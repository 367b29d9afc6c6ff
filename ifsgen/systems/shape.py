"""The statistics of the training data on which an architecture's defaults may depend."""

from typing import NamedTuple


class Shape(NamedTuple):
    """The statistics of the training latents.

    Attributes:
        dim: The number of coordinates that the blocks act on.
        points: The number of training rows.
        radius: The radius of a ball about 0 that holds 99.9% of the rows.
        map_count: The number of maps of the fractal that generated the data, if that is known.
        max_norm: The largest norm of a row.
        label_count: The number of labels, or 0 unless each can have mixture components of its own.
    """

    dim: int
    points: int = 20_000
    radius: float = 3.0
    map_count: int | None = None
    max_norm: float = 4.0
    label_count: int = 0
