"""File access for systems. The suffix selects the format: `fractint_format` or `yaml_format`."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from ifsgen.constructor.fractint_format import format_ifs, parse_ifs
from ifsgen.constructor.yaml_format import format_yaml, parse_yaml
from ifsgen.errors import IfsgenError, translate_write_errors
from ifsgen.systems.affine import AffineMaps

MAX_FILE_BYTES = 10_000_000  # bounds the time and memory of parsing


@contextmanager
def open_system_file(path: Path, entry_name: str | None = None) -> Iterator[dict[str, Any]]:
    """Yield the keyword arguments of `AffineSystem` from a YAML file, or from one entry of an `.ifs` file.

    This is a context manager so that the path is also added to an `IfsgenError` that the caller raises while it
    validates the arguments.
    """
    path = path.expanduser()
    try:
        text = _read_text(path)
        if path.suffix.lower() == ".ifs":
            yield parse_ifs(text, entry_name, default_name=path.stem)
        else:
            yield parse_yaml(text, default_name=path.stem)
    except OSError as error:
        raise IfsgenError(f"cannot read {path} ({error.strerror}); check the path") from error
    except IfsgenError as error:
        raise IfsgenError(f"{path}: {error}") from error


def _read_text(path: Path) -> str:
    if path.stat().st_size > MAX_FILE_BYTES:
        raise IfsgenError(f"the file is larger than {MAX_FILE_BYTES // 10**6} MB; keep only the system that you need")
    # Old files have comments in a DOS code page. Replacing those bytes is safe, as U+FFFD never parses as a digit.
    text = path.read_text(encoding="utf-8-sig", errors="replace")
    if "\0" in text:
        raise IfsgenError("the file is not UTF-8 text; save it as UTF-8")
    return text


def write_system_file(path: Path, maps: AffineMaps, name: str, nice_set: list[np.ndarray] | None) -> None:
    """Write a system in the format that the suffix of `path` selects. An `.ifs` file omits `nice_set`."""
    suffix = path.suffix.lower()
    if suffix == ".ifs":
        content = format_ifs(maps, name).encode()
    elif suffix in (".yaml", ".yml"):
        content = format_yaml(maps, name, nice_set).encode()
    else:
        raise IfsgenError(f"cannot infer the format of {path} from its suffix; end the name with .ifs or .yaml")

    if len(content) > MAX_FILE_BYTES:
        raise IfsgenError(
            f"{path} would exceed {MAX_FILE_BYTES // 10**6} MB and could not be read back; save the arrays instead"
        )
    with translate_write_errors(path):
        path.expanduser().write_bytes(content)
