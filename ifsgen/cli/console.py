"""Output to the terminal, or to the file or pipe that replaces it."""

import io
import sys


def print_to_stderr(text: str) -> None:
    """Print `text` as one line on stderr. It takes a single write, so that parallel jobs do not interleave."""
    print(text.replace("\n", " ") + "\n", end="", file=sys.stderr, flush=True)


def configure_output_encoding() -> None:
    """Let stdout and stderr print any character. Windows encodes redirected output as cp1252, which has no φ."""
    for stream in sys.stdout, sys.stderr:
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding=stream.encoding if stream.isatty() else "utf-8", errors="backslashreplace")
