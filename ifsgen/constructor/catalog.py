"""The catalog of classical fractals, and `resolve`, which converts a name or a path to a system."""

import re
from collections.abc import Callable
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np

from ifsgen.constructor.affine import AffineSystem
from ifsgen.constructor.files import open_system_file
from ifsgen.errors import IfsgenError

SystemLike = str | Path | AffineSystem


def _build_scaled_copies(name: str, ratio: float, offsets: np.ndarray) -> AffineSystem:
    """Build the maps `x → ratio · x + offsets[j]`."""
    map_count, dimension = offsets.shape
    return AffineSystem(np.tile(ratio * np.eye(dimension), (map_count, 1, 1)), offsets, name=name)


def _build_complex_maps(name: str, coefficients: list[tuple[complex, complex]]) -> AffineSystem:
    """Build the maps `z → a z + b` of the plane from the pairs `(a, b)`."""
    linear = [[[a.real, -a.imag], [a.imag, a.real]] for a, _ in coefficients]
    offset = [[b.real, b.imag] for _, b in coefficients]
    return AffineSystem(linear, offset, name=name)


def _build_cube_thirds(name: str, dimension: int, max_central_axes: int) -> AffineSystem:
    """Divide the unit cube into thirds, and keep the subcubes that are central along at most `max_central_axes`."""
    positions = [position for position in product(range(3), repeat=dimension) if position.count(1) <= max_central_axes]
    return _build_scaled_copies(name, 1 / 3, np.array(positions) / 3)


def _build_sierpinski_triangle(name: str) -> AffineSystem:
    vertices = np.array([[0, 0], [1, 0], [1 / 2, np.sqrt(3) / 2]])
    return _build_scaled_copies(name, 1 / 2, vertices / 2)


def _build_koch_curve(name: str) -> AffineSystem:
    rising_segment = complex(1, np.sqrt(3)) / 6  # of length 1/3, at 60°
    falling_segment = rising_segment.conjugate()
    coefficients = [(1 / 3, 0), (rising_segment, 1 / 3), (falling_segment, 1 / 3 + rising_segment), (1 / 3, 2 / 3)]
    return _build_complex_maps(name, coefficients)


def _build_barnsley_fern(name: str) -> AffineSystem:
    linear: list[list[list[float]]] = [
        [[0, 0], [0, 0.16]],
        [[0.85, 0.04], [-0.04, 0.85]],
        [[0.2, -0.26], [0.23, 0.22]],
        [[-0.15, 0.28], [0.26, 0.24]],
    ]
    offset: list[list[float]] = [[0, 0], [0, 1.6], [0, 1.6], [0, 0.44]]
    return AffineSystem(linear, offset, probabilities=[0.01, 0.85, 0.07, 0.07], name=name)


def _build_heighway_dragon(name: str) -> AffineSystem:
    return _build_complex_maps(name, [(0.5 + 0.5j, 0), (-0.5 + 0.5j, 1)])


# Each builder receives its key as the name of the system.
_BUILDERS: dict[str, Callable[[str], AffineSystem]] = {
    "cantor": partial(_build_cube_thirds, dimension=1, max_central_axes=0),
    "cantor_dust": partial(_build_cube_thirds, dimension=2, max_central_axes=0),
    "sierpinski": _build_sierpinski_triangle,
    "sierpinski_carpet": partial(_build_cube_thirds, dimension=2, max_central_axes=1),
    "koch": _build_koch_curve,
    "menger": partial(_build_cube_thirds, dimension=3, max_central_axes=1),
    "fern": _build_barnsley_fern,
    "dragon": _build_heighway_dragon,
}
CATALOGUE = tuple(_BUILDERS)


def _load_system(path: Path, entry_name: str | None = None) -> AffineSystem:
    with open_system_file(path, entry_name) as arguments:
        return AffineSystem(**arguments)


def resolve(system: SystemLike) -> AffineSystem:
    """Return the system for a name in `CATALOGUE`, a `.yaml`, `.yml` or `.ifs` file, or `FILE.ifs:ENTRY`.

    An `AffineSystem` is returned unchanged. Names are case-insensitive, and may have spaces or hyphens for `_`.

    >>> resolve("sierpinski")
    AffineSystem('sierpinski', maps=3, dimension=2)
    """
    if isinstance(system, AffineSystem):
        return system
    specifier = str(system).strip()

    name = re.sub(r"[ -]", "_", specifier.lower())
    if name in _BUILDERS:
        return _BUILDERS[name](name)

    entry_match = re.fullmatch(r"(?P<path>.*\.ifs):(?P<entry>.+)", specifier, re.IGNORECASE)
    if entry_match:
        return _load_system(Path(entry_match["path"]), entry_match["entry"].strip())
    if specifier.lower().endswith((".ifs", ".yaml", ".yml")):
        return _load_system(Path(specifier))
    raise IfsgenError(
        f"there is no system called {specifier!r}; give one of {', '.join(CATALOGUE)}, a .yaml or .ifs file, "
        "or FILE.ifs:ENTRY"
    )
