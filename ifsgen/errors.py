"""The exceptions that ifsgen raises deliberately, and helpers that format their messages."""

import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

# The dictionary keys that Hydra's override grammar accepts. It does not allow quoted keys.
UNQUOTED_KEY_PATTERN = re.compile(r"[A-Za-z_]\w*( \w+)*", re.ASCII)

# Identifiers and paths that Hydra parses as strings without quotes. Its keywords are excluded.
_UNQUOTED_VALUE_PATTERN = re.compile(r"(?!(true|false|null|inf|nan)$)(\.*/|[a-z_])[\w./:-]*", re.ASCII | re.IGNORECASE)


class IfsgenError(ValueError):
    """An error that the user can correct. The message is one line: the cause, then the remedy."""


class Interrupted(KeyboardInterrupt):
    """A signal stopped the job. The argument is the signal number."""


@contextmanager
def translate_write_errors(path: Path) -> Iterator[None]:
    """Convert an `OSError` raised while writing `path` into an `IfsgenError`."""
    try:
        yield
    except OSError as error:
        raise IfsgenError(
            f"cannot write {path} ({error.strerror or error}); check the directory and the free disk space."
        ) from None


def format_override(key: str, value: str | Path | Sequence[str] | Mapping[str, str]) -> str:
    """Format `key=value` for a POSIX shell, quoted so that the command receives exactly `value`.

    >>> print(format_override("data.columns", ["age", "net income"]))
    'data.columns=[age,"net income"]'
    """
    if isinstance(value, Path):
        literal = _quote_string(value.as_posix())
    elif isinstance(value, str):
        literal = _quote_string(value)
    elif isinstance(value, Mapping):
        literal = "{" + ",".join(f"{name}:{_quote_string(item)}" for name, item in value.items()) + "}"
    else:
        literal = "[" + ",".join(map(_quote_string, value)) + "]"
    return shlex.quote(f"{key}={literal}")


def _quote_string(text: str) -> str:
    """Quote and escape `text`, so that Hydra and OmegaConf parse it as this exact string."""
    if _UNQUOTED_VALUE_PATTERN.fullmatch(text):
        return text
    # A backslash is an escape character only before `${` (in OmegaConf) and before a quote (in Hydra).
    text = re.sub(r"(\\*)\$\{", r"\1\1\\${", text)
    text = re.sub(r'(\\*)"', r'\1\1\\"', text)
    text = re.sub(r"(\\+)\Z", r"\1\1", text)  # trailing backslashes precede the closing quote
    return f'"{text}"'
