"""`DataSource`, the object behind each value of `data=`."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from ifsgen.config import DataConfig
from ifsgen.data.dataset import Dataset
from ifsgen.errors import IfsgenError


@dataclass(frozen=True)
class DataSource:
    """A reader and the settings that it takes.

    Attributes:
        name: The value of `DataConfig.name` that selects this source.
        read: Called as `read(config, seed)` to read or generate the data. It sets `Dataset.kind`, and raises
            `IfsgenError` for an error that the user can correct.
        settings: The fields of `DataConfig` that `read` uses. `load` rejects a value for any other field, except for
            `root` and `held_out`, which every source accepts.
        read_offline: For a source whose `read` downloads absent files, a reader that raises `IfsgenError` instead.
    """

    name: str
    read: Callable[[DataConfig, int], Dataset]
    settings: tuple[str, ...] = ()
    read_offline: Callable[[DataConfig, int], Dataset] | None = None


def resolve_data_path(config: DataConfig) -> Path:
    """Return `config.path` with `~` expanded.

    Raises:
        IfsgenError: If `config.path` is not set or does not exist.
    """
    if not config.path:
        raise IfsgenError(f"data={config.name} requires a path to read; add data.path=PATH.")
    path = Path(os.path.expanduser(config.path))
    if not path.exists():
        raise IfsgenError(f"{path.absolute()} does not exist; check data.path.")
    return path
