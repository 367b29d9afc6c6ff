"""Decompression and decoding of a text file to UTF-8 with LF line endings."""

import bz2
import gzip
import io
import lzma
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from ifsgen.data.formatting import format_count, format_error
from ifsgen.errors import IfsgenError

MAX_TEXT_BYTES = 4 * 10**9  # the text is held in memory
READ_BLOCK_BYTES = 2**20
DECOMPRESSORS: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
COMPRESSED_SUFFIXES = (*DECOMPRESSORS, ".zip")
# The supported encodings of a file without a byte-order mark. They must be named: the statistical detection that
# UnicodeDammit otherwise uses takes a Windows-1252 table with a few accents for another code page.
ENCODINGS = ["utf-8", "windows-1252"]


def read_text_file(path: Path) -> bytes:
    """Read a text file, which may be compressed, as UTF-8 with LF line endings.

    Raises:
        IfsgenError: If the file is binary, damaged, or larger than `MAX_TEXT_BYTES` after decompression.
    """
    from bs4 import UnicodeDammit

    content = _read_decompressed(path)
    if not content:
        return content

    text = UnicodeDammit(content, user_encodings=ENCODINGS).unicode_markup or ""
    if "\0" in text:
        raise IfsgenError(f"{path} does not contain plain text; correct its suffix, or save it as 'CSV UTF-8'.")
    return encode_lines(text)


def encode_lines(text: str) -> bytes:
    """Encode `text` as UTF-8 with LF line endings."""
    return text.replace("\r\n", "\n").replace("\r", "\n").encode()


def validate_text_size(byte_count: int, path: Path) -> None:
    """Raise `IfsgenError` if `byte_count`, the size of the content of `path`, exceeds `MAX_TEXT_BYTES`."""
    if byte_count > MAX_TEXT_BYTES:
        raise IfsgenError(
            f"{path} contains more than the limit of {MAX_TEXT_BYTES / 1e9:g} GB of text; save it as Parquet or .npy."
        )


def _read_decompressed(path: Path) -> bytes:
    validate_text_size(path.stat().st_size, path)
    content = io.BytesIO()
    try:
        with _open_decompressed(path) as file:
            # The size is checked after each block, because a small file can decompress to any size.
            while block := file.read(READ_BLOCK_BYTES):
                content.write(block)
                validate_text_size(content.tell(), path)
    except (EOFError, RuntimeError, gzip.BadGzipFile, lzma.LZMAError, zipfile.BadZipFile, zlib.error) as error:
        raise IfsgenError(
            f"{path} cannot be decompressed ({format_error(error)}); download it again, or extract it first."
        ) from None
    return content.getvalue()


@contextmanager
def _open_decompressed(path: Path) -> Iterator[IO[bytes]]:
    suffix = path.suffix.lower()
    if suffix == ".zip":
        with zipfile.ZipFile(path) as archive, archive.open(_find_only_member(archive, path)) as file:
            yield file
    else:
        with DECOMPRESSORS.get(suffix, open)(path, "rb") as file:
            yield file


def _find_only_member(archive: zipfile.ZipFile, path: Path) -> str:
    # macOS adds hidden files to the archives that it creates.
    names = [name for name in archive.namelist() if not name.endswith("/") and not Path(name).name.startswith(".")]
    if len(names) != 1:
        raise IfsgenError(f"{path} contains {format_count(len(names), 'file')}; extract it and give a single table.")
    return names[0]
