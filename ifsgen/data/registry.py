"""The registry of data sources, and `load`, which runs one of them."""

import math
from dataclasses import fields

from ifsgen.config import DataConfig
from ifsgen.data.builtin_sources import BUILTIN_SOURCES
from ifsgen.data.data_source import DataSource
from ifsgen.data.dataset import Dataset
from ifsgen.data.formatting import format_error
from ifsgen.data.limits import MAX_IMAGE_SIDE
from ifsgen.errors import IfsgenError
from ifsgen.runtime.memory import translate_memory_errors

# Generated points are held in memory, and this many take 800 MB in two dimensions.
MAX_GENERATED_POINTS = 50_000_000
# Every source accepts these settings. `root` is one of them so that one value can serve a sweep over sources.
SHARED_SETTINGS = ("name", "root", "held_out")

SOURCES: dict[str, DataSource] = {source.name: source for source in BUILTIN_SOURCES}


def register_source(source: DataSource) -> None:
    """Make `source` available to `load` under `source.name`.

    Registering a name again replaces its source, so a notebook cell can be run twice.

    Raises:
        IfsgenError: If the name is that of a built-in source, or `source.settings` names no field of `DataConfig`.
    """
    if any(source.name == builtin.name for builtin in BUILTIN_SOURCES):
        raise IfsgenError(f"{source.name!r} is a built-in data source; register yours under another name.")

    field_names = [field.name for field in fields(DataConfig)]
    for setting in source.settings:
        if setting not in field_names:
            raise IfsgenError(
                f"the data source {source.name!r} lists the unknown setting {setting!r}; "
                f"choose among {', '.join(field_names)}."
            )
    SOURCES[source.name] = source


def load(config: DataConfig, seed: int, allow_download: bool = True) -> Dataset:
    """Read or generate the data that `config` describes.

    Args:
        config: `config.name` selects the source, and the other fields are its settings.
        seed: The random seed. Of the built-in sources, only `moons` and `fractal` depend on it.
        allow_download: Whether a standard dataset that is absent from `config.root` is downloaded.

    Raises:
        IfsgenError: If a setting is invalid or unused by the source, or the data cannot be read.
    """
    if config.name not in SOURCES:
        raise IfsgenError(f"there is no data source {config.name!r}; choose among {', '.join(SOURCES)}.")
    source = SOURCES[config.name]
    _reject_unused_settings(config, source)
    _validate_setting_values(config)

    read = source.read if allow_download else source.read_offline or source.read
    try:
        with translate_memory_errors():  # A failed memory mapping is an `OSError` too.
            return read(config, seed)
    except OSError as error:
        path = error.filename or config.path or config.root
        raise IfsgenError(
            f"cannot read {path} ({format_error(error)}); check the file and the free disk space."
        ) from None


def _reject_unused_settings(config: DataConfig, source: DataSource) -> None:
    for field in fields(config):
        is_accepted = field.name in SHARED_SETTINGS or field.name in source.settings
        if is_accepted or getattr(config, field.name) == field.default:
            continue
        alternatives = " or ".join(f"data={other.name}" for other in SOURCES.values() if field.name in other.settings)
        raise IfsgenError(f"data.{field.name} does nothing for data={source.name}; remove it, or use {alternatives}.")


def _validate_setting_values(config: DataConfig) -> None:
    if config.missing not in (None, "error", "drop"):
        raise IfsgenError(
            f"data.missing is {config.missing!r}; set it to error or drop, or omit it to keep missing values."
        )
    if config.size is not None and not 1 <= config.size <= MAX_IMAGE_SIDE:
        raise IfsgenError(f"data.size is {config.size}; set it to between 1 and {MAX_IMAGE_SIDE} pixels.")
    if not 1 <= config.points <= MAX_GENERATED_POINTS:
        raise IfsgenError(f"data.points is {config.points}; set it to between 1 and {MAX_GENERATED_POINTS:,}.")
    if not 0 <= config.noise < math.inf:
        raise IfsgenError(f"data.noise is {config.noise}; set it to a finite standard deviation of 0 or more.")
