"""The overrides that messages print must reach a command unchanged when they are pasted into a shell."""

import shlex
from pathlib import Path

import pytest
from hydra.core.override_parser.overrides_parser import OverridesParser
from hypothesis import given, settings
from hypothesis import strategies as st
from omegaconf import OmegaConf

from ifsgen.errors import format_override

TOKENS = ["a", "é", "1", ".", "/", ":", "-", " ", "\t", ",", "=", "~", "'", '"', "\\", "$", "${", "}", "[", "(", "`"]
STRINGS = st.lists(st.sampled_from(TOKENS), max_size=8).map("".join)


def parse_override(shell_text):
    """Return the value of `key` after the shell, Hydra and OmegaConf have parsed `shell_text`."""
    (argument,) = shlex.split(shell_text)
    override = OverridesParser.create().parse_override(argument)
    assert override.key_or_group == "key"
    assert not override.is_sweep_override()
    return OmegaConf.to_container(OmegaConf.create({"key": override.value()}), resolve=True)["key"]


@pytest.mark.parametrize("text", ["runs/données", "a (1)", "${oc.env:HOME}", "\\${x}", "Null", "inf", ".5", "1e3", ""])
def test_strings_with_special_syntax_round_trip(text):
    assert parse_override(format_override("key", text)) == text


@settings(max_examples=300)
@given(STRINGS | st.lists(STRINGS, max_size=3))
def test_any_string_or_list_round_trips(value):
    assert parse_override(format_override("key", value)) == value


def test_plain_values_are_not_quoted():
    assert format_override("resume", Path("runs/2027-01-03_1.x")) == "resume=runs/2027-01-03_1.x"
    assert format_override("data.columns", ["a", "b c"]) == """'data.columns=[a,"b c"]'"""
