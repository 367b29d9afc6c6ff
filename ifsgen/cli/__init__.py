"""The command line. This is the only part of ifsgen that imports Hydra or prints.

Read `schemas` first: it defines the settings of each command. `launch` runs a command under Hydra, and `error_messages`
rewords Hydra's errors. `training` implements the training command, with the callbacks of `monitors`; `sampling` and
`commands` implement the others. `sweeps` and `workers` support `--multirun`.

The commands import torch only after they have validated their arguments, so that `--help` and most errors are fast.
"""

from ifsgen.cli.launch import launch_command


def train() -> None:
    """Run `ifsgen-train`."""
    launch_command("train")


def sample() -> None:
    """Run `ifsgen-sample`."""
    launch_command("sample")


def report() -> None:
    """Run `ifsgen-report`."""
    launch_command("report")


def check() -> None:
    """Run `ifsgen-check`."""
    launch_command("check")


def construct() -> None:
    """Run `ifsgen-construct`."""
    launch_command("construct")
