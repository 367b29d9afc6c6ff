"""One-line errors for pretrained networks that cannot be loaded from Hugging Face, its cache or a directory."""

from collections.abc import Iterator
from contextlib import contextmanager

from ifsgen.errors import IfsgenError
from ifsgen.runtime.memory import translate_memory_errors


class HubError(IfsgenError):
    """A pretrained network could not be downloaded or read. `reason` is the name of the original exception type."""

    reason: str


@contextmanager
def translate_hub_errors(source: str, remedy: str) -> Iterator[None]:
    """Convert a failure to load the network `source` to a `HubError` whose message ends with `remedy`.

    An `IfsgenError` propagates, and a failed allocation is reported as such.
    """
    try:
        with translate_memory_errors():
            yield
    except IfsgenError:
        raise
    except Exception as error:  # The hub re-raises its HTTP client's errors, which are not instances of `OSError`.
        reason = type(error).__name__
        hub_error = HubError(f"cannot load {source} ({reason}); {remedy}.")
        hub_error.reason = reason
        raise hub_error from None
