"""The run directory: its file names, atomic writes, checksums and lock. Nothing in it is pickled or executed.

Torch is imported only by the methods that handle tensors. A new run can therefore store its config, and so become
resumable, before that slow import.
"""

import json
import os
import re
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import yaml
from filelock import FileLock, Timeout
from safetensors import SafetensorError, safe_open

from ifsgen.config import Config, parse_config, to_plain_data, validate_type
from ifsgen.errors import IfsgenError, format_override, translate_write_errors
from ifsgen.runtime import migrations
from ifsgen.runtime.memory import translate_memory_errors

if TYPE_CHECKING:
    from torch import Tensor

RUN_FORMAT = 3  # the format that this version writes; `migrations` converts the earlier ones

CONFIG_FILE = "config.yaml"  # Its presence marks a directory as a run.
SOURCE_FILE = "source.json"  # the fingerprint of the data that the run began with
LABELS_FILE = "labels.safetensors"
DATA_FILE = "data.json"  # the metadata of the encoded dataset
SUMMARY_FILE = "summary.safetensors"  # the counts that sampling needs from the training rows
SPACE_FILE = "space.safetensors"
MODEL_FILE = "model.safetensors"
MAPS_FILE = "maps.yaml"
METRICS_FILE = "metrics.jsonl"
BOUND_FILE = "bound.json"
REPORT_FILE = "report.html"
SAMPLES_FILE = "samples.png"
CHECKPOINT_FILE = "checkpoint.safetensors"
PREVIOUS_CHECKPOINT_FILE = "checkpoint.previous.safetensors"
CHECKPOINT_FILES = (CHECKPOINT_FILE, PREVIOUS_CHECKPOINT_FILE)  # the latest first
SEARCH_RESULT_FILE = "found.npy"  # the maps that a search found before training; deleted with the checkpoints
LOCK_FILE = ".lock"
TEMPORARY_FILE_PREFIX = ".partial."

MAX_CONFIG_BYTES = 2**20  # far more than any config needs; a larger file is not parsed

# What the parsers, and the code that interprets their results, raise for a damaged file.
DAMAGED_FILE_ERRORS = (
    OSError,
    EOFError,
    ValueError,
    LookupError,
    TypeError,
    RuntimeError,
    SafetensorError,
    yaml.YAMLError,
)


@dataclass
class RunRecord:
    """The section `record` of `config.yaml`: what happened in a run, as opposed to its settings.

    Attributes:
        merged_duplicates: The number of training rows that were not counted, as they are duplicates of other rows.
        notes: The notes from reading the data and from training.
    """

    merged_duplicates: int | None = None
    notes: list[str] = field(default_factory=list)


@contextmanager
def write_atomically(path: Path, backup: Path | None = None) -> Iterator[Path]:
    """Yield a temporary path to write to. On success, flush that file to the disk and rename it to `path`.

    Args:
        path: The destination. The temporary path has the same directory and suffix.
        backup: Where to move an existing file at `path`, or None to overwrite it.

    Raises:
        IfsgenError: If the file cannot be written.
    """
    temporary_path = path.with_name(f"{TEMPORARY_FILE_PREFIX}{os.getpid()}.{path.name}")
    try:
        with translate_write_errors(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            yield temporary_path
            with temporary_path.open("rb+") as file:
                os.fsync(file.fileno())
            if backup is not None and path.exists():
                path.replace(backup)
            temporary_path.replace(path)
    finally:
        with suppress(OSError):
            temporary_path.unlink()


def compute_checksum(tensors: Mapping[str, "Tensor"], info: str = "") -> str:
    """Return the CRC-32 of `info` and of the names and bytes of the `tensors`, which are contiguous and on the CPU."""
    checksum = zlib.crc32(info.encode())
    for name in sorted(tensors):
        checksum = zlib.crc32(name.encode(), checksum)
        checksum = zlib.crc32(tensors[name].numpy().data, checksum)
    return str(checksum)


def _is_truncated(content: bytes, settings: Mapping[str, Any]) -> bool:
    """Return whether a config ends before its last line, `seed`. The lost settings would silently become defaults."""
    has_only_known_keys = settings.keys() <= {"record", *vars(Config())}  # otherwise it was edited, and not cut off
    return has_only_known_keys and re.search(rb"^seed:.*\n", content, re.MULTILINE) is None


class RunDirectory:
    """The files of one run.

    Every `write_*` method is atomic. Every `read_*` method raises `IfsgenError` for a missing or damaged file. A
    `name` is that of a file in the directory, such as `MODEL_FILE`.
    """

    def __init__(self, path: str | Path) -> None:
        self.path = Path(os.path.expanduser(path))

    def has_file(self, name: str) -> bool:
        return (self.path / name).is_file()

    # Locking and creation

    @contextmanager
    def acquire_lock(self) -> Iterator[None]:
        """Hold the directory's write lock, and delete any temporary files that a killed job left.

        The operating system releases the lock when its process dies, so it is never stale.

        Raises:
            IfsgenError: If another job holds the lock.
        """
        lock = FileLock(self.path / LOCK_FILE, blocking=False)
        with translate_write_errors(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
            try:
                lock.acquire()
            except Timeout:
                raise IfsgenError(
                    f"another job is writing {self.path}; wait for it, or use another directory."
                ) from None
        try:
            for temporary_path in self.path.glob(f"{TEMPORARY_FILE_PREFIX}*"):
                temporary_path.unlink()
            yield
        finally:
            lock.release()

    @contextmanager
    def create_run(self, config: Config) -> Iterator[None]:
        """Create the directory, store `config` in it, and hold its lock.

        An `IfsgenError` inside the `with` block leaves either no directory, or a run that can be resumed.

        Raises:
            IfsgenError: If the directory is locked or not empty.
        """
        # Locking creates a file, so a directory that no job has locked is checked first.
        if not self.has_file(LOCK_FILE):
            self._require_empty()
        try:
            with self.acquire_lock():
                self._require_empty()
                try:
                    self.write_config(config)
                    yield
                except IfsgenError:
                    self._delete_files_if_no_results()
                    raise
        except IfsgenError:
            # This follows the release of the lock, because Windows cannot delete a lock file that is held.
            with suppress(OSError):
                self.path.rmdir()
            raise

    def _require_empty(self) -> None:
        if self.has_file(CONFIG_FILE):
            message = f"{self.path} already holds a run; choose another out="
            if not self.has_file(REPORT_FILE):
                message += f", or finish it with {format_override('resume', self.path)}"
            raise IfsgenError(message)

        names = os.listdir(self.path) if self.path.is_dir() else []
        has_other_files = any(name != LOCK_FILE and not name.startswith(TEMPORARY_FILE_PREFIX) for name in names)
        if self.path.is_file() or has_other_files:
            raise IfsgenError(f"{self.path} exists and is not an empty directory; choose another out=.")

    def _delete_files_if_no_results(self) -> None:
        """Empty the directory if it has only the files that a run writes before it has trained anything."""
        initial_files = (METRICS_FILE, SOURCE_FILE, LABELS_FILE, CONFIG_FILE, LOCK_FILE)
        with suppress(OSError):
            if set(os.listdir(self.path)) <= set(initial_files):
                for name in initial_files:
                    (self.path / name).unlink(missing_ok=True)

    # Errors in reading

    @contextmanager
    def guard_read(self, name: str) -> Iterator[Path]:
        """Yield the path of the file `name`, and report a failure inside the `with` block as damage to that file.

        Raises:
            IfsgenError: If the file is missing, or if the block raises one of `DAMAGED_FILE_ERRORS`.
        """
        path = self.path / name
        if not path.is_file():
            raise IfsgenError(self._describe_missing_file(name))
        try:
            with translate_memory_errors():  # A file that does not fit in memory is not damaged.
                yield path
        except IfsgenError:
            raise
        except DAMAGED_FILE_ERRORS:
            remedy = "delete it to resume from an earlier state" if name in CHECKPOINT_FILES else "restore a copy"
            raise IfsgenError(f"{path} is damaged or belongs to another run; {remedy}.") from None

    def _describe_missing_file(self, name: str) -> str:
        if self.path.is_file():
            return f"{self.path} is a file, not a run directory; name the directory that training wrote."
        if not self.has_file(CONFIG_FILE):
            nested_config = min(self.path.glob(f"*/{CONFIG_FILE}"), default=None)
            remedy = (
                f"name one of the runs in it, such as {nested_config.parent}" if nested_config else "check the path"
            )
            return f"{self.path} is not a run directory (it has no {CONFIG_FILE}); {remedy}."
        if name in (MODEL_FILE, DATA_FILE) and not self.has_file(MODEL_FILE):
            return f"{self.path} has no {name} yet; finish that run with {format_override('resume', self.path)}"
        return f"{self.path / name} is missing; restore a copy."

    # Text, JSON and the config

    def write_text(self, name: str, text: str) -> None:
        with write_atomically(self.path / name) as temporary_path:
            temporary_path.write_text(text, encoding="utf-8")

    def write_json(self, name: str, value: Any) -> None:
        self.write_text(name, json.dumps(value, indent=2, allow_nan=False) + "\n")

    def read_json(self, name: str) -> Any:
        with self.guard_read(name) as path:
            return json.loads(path.read_bytes())

    def write_config(self, config: Config, record: RunRecord | None = None) -> None:
        header = {"format": RUN_FORMAT} if record is None else {"format": RUN_FORMAT, "record": asdict(record)}
        self.write_text(
            CONFIG_FILE, yaml.safe_dump(header | to_plain_data(config), sort_keys=False, allow_unicode=True)
        )

    def read_config(self) -> Config:
        """Read the run's config, converting one that an older version wrote."""
        settings = self._read_config_file()
        settings.pop("record", None)
        return parse_config(Config, settings)

    def read_record(self) -> RunRecord:
        """Read the section `record` of the config. It is empty if an older version wrote the run."""
        return validate_type(RunRecord, self._read_config_file().get("record", {}), "record")

    def _read_config_file(self) -> dict[str, Any]:
        with self.guard_read(CONFIG_FILE) as path:
            if path.stat().st_size > MAX_CONFIG_BYTES:
                raise ValueError("the config is too large")
            content = path.read_bytes()
            settings = dict(yaml.safe_load(content))
            run_format = int(settings.pop("format"))
            if run_format not in range(1, RUN_FORMAT + 1):
                raise IfsgenError(
                    f"{self.path} has format {run_format} and this ifsgen reads {RUN_FORMAT}; upgrade ifsgen."
                )
            if _is_truncated(content, settings):
                raise IfsgenError(f"{path} is truncated, as it lacks a complete line `seed: N`; restore a copy.")
            return migrations.migrate_config(settings, run_format)

    # Arrays and tensors

    def write_array(self, name: str, array: np.ndarray) -> None:
        with write_atomically(self.path / name) as temporary_path:
            np.save(temporary_path, array, allow_pickle=False)

    def read_array(self, name: str) -> np.ndarray:
        with self.guard_read(name) as path:
            # Memory mapping checks the shape in the header against the file's size before anything is allocated.
            return np.array(np.load(path, mmap_mode="r", allow_pickle=False))

    def write_tensors(self, name: str, tensors: Mapping[str, "Tensor"], info: Any = None) -> None:
        """Write a safetensors file with a checksum. A new checkpoint keeps the existing one as the previous checkpoint.

        Args:
            name: The name of the file.
            tensors: The tensors by key, on any device.
            info: A JSON-serializable value to store in the file's header.
        """
        from safetensors.torch import save

        cpu_tensors = {key: tensor.detach().cpu().contiguous().clone() for key, tensor in tensors.items()}
        info_text = json.dumps(info)
        metadata = {"format": str(RUN_FORMAT), "info": info_text, "checksum": compute_checksum(cpu_tensors, info_text)}
        content = save(cpu_tensors, metadata)

        backup = self.path / PREVIOUS_CHECKPOINT_FILE if name == CHECKPOINT_FILE else None
        with write_atomically(self.path / name, backup) as temporary_path:
            temporary_path.write_bytes(content)

    def read_tensors(self, name: str) -> tuple[dict[str, "Tensor"], Any]:
        """Return the tensors, on the CPU, and the `info` that `write_tensors` stored, after verifying the checksum."""
        with self.guard_read(name) as path, safe_open(path, "pt") as file:
            tensors = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118 (`file` is not iterable)
            metadata = file.metadata()
            if metadata["checksum"] != compute_checksum(tensors, metadata["info"]):
                raise ValueError("checksum mismatch")
            if metadata["format"] == "1" and name in CHECKPOINT_FILES:
                tensors = migrations.migrate_format_1_checkpoint(tensors, self.read_config().loss.name)
            return tensors, json.loads(metadata["info"])

    def read_tensor_info(self, name: str) -> Any:
        """Return the `info` that `write_tensors` stored. This reads only the header, and verifies no checksum."""
        with self.guard_read(name) as path, safe_open(path, "pt") as file:
            return json.loads(file.metadata()["info"])

    # Metrics

    def append_metrics(self, row: Mapping[str, Any]) -> None:
        path = self.path / METRICS_FILE
        with translate_write_errors(path), path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(row) + "\n")

    def write_metrics(self, rows: list[dict[str, Any]]) -> None:
        self.write_text(METRICS_FILE, "".join(json.dumps(row) + "\n" for row in rows))

    def read_metrics(self) -> list[dict[str, Any]]:
        """Return the rows of metrics, or an empty list if the run has recorded none."""
        if not self.has_file(METRICS_FILE):
            return []
        with self.guard_read(METRICS_FILE) as path:
            # Text after the last newline is an incomplete row from a job that was killed while it appended.
            complete_lines = path.read_bytes().split(b"\n")[:-1]
            return [dict(json.loads(line)) for line in complete_lines]

    # Checkpoints

    def find_latest_checkpoint(self) -> str | None:
        """Return the file name of the latest checkpoint, or None if there is no checkpoint."""
        return next((name for name in CHECKPOINT_FILES if self.has_file(name)), None)

    def delete_checkpoints(self) -> None:
        """Delete the files that serve only to resume an unfinished stage."""
        for name in (PREVIOUS_CHECKPOINT_FILE, CHECKPOINT_FILE, SEARCH_RESULT_FILE):
            (self.path / name).unlink(missing_ok=True)
