"""Read a 3-D point cloud: every vertex of a .ply, .obj or .xyz file, once and in file order."""

import warnings
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from ifsgen.config import DataConfig
from ifsgen.data.dataset import Dataset
from ifsgen.data.formatting import format_count, format_error, format_list
from ifsgen.data.ply import AXIS_NAMES, read_ply_vertices
from ifsgen.data.tabular import frames, table_files
from ifsgen.data.tabular.table_source import TableSource, normalize_name
from ifsgen.errors import IfsgenError

if TYPE_CHECKING:
    import pandas as pd


def is_point_cloud(path: Path, config: DataConfig) -> bool:
    """Test whether `path` is read as a point cloud. With `data.types`, an .xyz file is read as a table instead."""
    suffix = path.suffix.lower()
    return suffix in (".ply", ".obj") or (suffix == ".xyz" and not config.types)


def read_point_cloud(path: Path, config: DataConfig) -> Dataset:
    """Read the coordinates that `config.columns` selects, by default x, y and z.

    The dataset has no schema: coordinates on a lattice are positions and not counts, so samples must not be rounded.
    """
    if path.suffix.lower() == ".xyz":
        frame, table = _read_xyz_columns(path, config)
    else:
        frame, table = _read_mesh_vertices(path, config)
    table.types = dict.fromkeys(frame, "continuous")

    # Scanners write NaN where they measured nothing, so such rows are dropped by default.
    dataset = frames.build_dataset(frame, table, config.missing or "drop", report_types=False)
    return replace(dataset, columns=None, schema=None, kind="points")


def _read_xyz_columns(path: Path, config: DataConfig) -> tuple["pd.DataFrame", TableSource]:
    """Read the columns called x, y and z, or else the first three after any column of chemical element symbols."""
    frame, table = table_files.read_table(path, config)
    extra_column_count = frame.shape[1] - len(AXIS_NAMES)  # colors or normals, for example
    if config.columns or extra_column_count <= 0:
        return frame, table

    names = [normalize_name(name).lstrip("/") for name in table.header or []]  # a header may start with "//"
    if set(AXIS_NAMES) <= set(names):
        column_indices = [names.index(axis_name) for axis_name in AXIS_NAMES]
    elif frame[0].dtype.kind != "f" and frame[0].str.isalpha().all():
        column_indices = [1, 2, 3]
    else:
        column_indices = [0, 1, 2]

    column_names = format_list([table.get_column_name(index) for index in column_indices])
    table.notes.append(
        f"Read columns {column_names} of {path} as x, y and z, and ignored "
        f"{format_count(extra_column_count, 'other column')}; data.columns changes this."
    )
    return frame[column_indices], table


def _read_mesh_vertices(path: Path, config: DataConfig) -> tuple["pd.DataFrame", TableSource]:
    import pandas as pd

    table_files.reject_text_options(path, config)
    if config.types:
        raise IfsgenError(f"data.types does nothing for the vertices of {path}; remove it.")

    format_name = path.suffix[1:].upper()
    try:
        vertices = read_ply_vertices(path) if format_name == "PLY" else _read_obj_vertices(path)
    except IfsgenError:  # a subclass of ValueError
        raise
    except (ValueError, IndexError, TypeError) as error:
        raise IfsgenError(f"{path} cannot be read as {format_name} ({format_error(error)}); export it again.") from None
    if len(vertices) == 0:
        raise IfsgenError(f"{path} has no vertices; export the points or the mesh as {format_name} again.")

    table = TableSource(str(path), len(AXIS_NAMES), header=AXIS_NAMES, requested_columns=config.columns)
    return pd.DataFrame(vertices, copy=False)[table.select_columns()], table


def _read_obj_vertices(path: Path) -> np.ndarray:
    """Read the `v` lines as a table. Mesh libraries would split and drop vertices to suit the faces."""
    with path.open(encoding="utf-8-sig", errors="replace") as file, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # NumPy warns if there are no lines, which the caller reports
        vertex_lines = (line for line in file if line.split(maxsplit=1)[:1] == ["v"])
        return np.loadtxt(vertex_lines, usecols=(1, 2, 3), ndmin=2)
