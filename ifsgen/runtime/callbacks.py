"""The interface through which a job reports its progress. The library itself never prints."""

from typing import Any


class Callback:
    """A receiver of a job's notes and metrics.

    Override the methods that you need, and pass an instance to `ifsgen.fit(..., callbacks=[...])`.
    """

    def on_note(self, text: str) -> None:
        """Handle a message for the user, such as the name of a column that was dropped."""

    def on_metrics(self, row: dict[str, Any]) -> None:
        """Handle one row of `metrics.jsonl`.

        Args:
            row: Always has `stage`, `step`, `seconds` and `progress` (the fraction of the stage's budget that is
                used). Most rows also have `loss` and `constant`, the contraction constant.
        """
