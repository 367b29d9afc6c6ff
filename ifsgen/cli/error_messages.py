"""Rewording the errors of Hydra and OmegaConf as one line with a remedy."""

import re
from dataclasses import fields, is_dataclass
from typing import Any

from hydra.errors import MissingConfigException, OverrideParseException
from omegaconf.errors import GrammarParseError, InterpolationResolutionError

from ifsgen.cli.schemas import SCHEMAS
from ifsgen.config import format_unknown_setting, iter_setting_types
from ifsgen.errors import UNQUOTED_KEY_PATTERN, format_override

TYPE_DESCRIPTIONS = {int: "an integer", float: "a number", bool: "true or false", str: "a string"}
LIST_EXAMPLES = {"model.layers": ["mixing", "moe"], "data.columns": ["age", "height"], "imports": ["my_blocks"]}
COLUMN_MAPPING_KEYS = ("given", "data.types")  # the settings that map column names to values


def format_unknown_override(key: str, command: str) -> str:
    """Format the error message for a `key` that is not a setting of `command`."""
    return format_unknown_setting(key, dict(iter_setting_types(SCHEMAS[command])))


def format_hydra_error(error: Exception, command: str) -> str:
    """Format an error that Hydra or OmegaConf raised for the arguments of `command`."""
    setting_types = dict(iter_setting_types(SCHEMAS[command]))
    if isinstance(error, OverrideParseException):
        return f"cannot parse the override {error.override!r}; {_format_syntax_remedy(error.override, setting_types)}"
    if isinstance(error, MissingConfigException) and error.options:
        group, _, name = str(error.missing_cfg_file).rpartition("/")
        return f"there is no {group}={name}; choose among {', '.join(error.options)}."

    # Hydra distinguishes the other errors only by their text.
    message = str(error).strip().split("\n")[0].rstrip(".")
    if unknown_key := re.match(r"Could not override '([^']*)'", message):
        return format_unknown_override(unknown_key[1], command)
    if message.startswith("Ambiguous value"):
        return f"{message}; add --multirun to sweep, brackets for a list, or inner quotes for a string with a comma."
    if any(isinstance(cause, InterpolationResolutionError | GrammarParseError) for cause in (error, error.__cause__)):
        return f"{message}; ${{…}} refers to another setting, so write \\${{ to keep it as text."

    invalid_value = re.match(r"Error merging override \+*(?P<override>(?P<key>[\w.]+)=.*)", message)
    if invalid_value and invalid_value["key"] in setting_types:
        key = invalid_value["key"]
        return f"cannot use {invalid_value['override']}; {_format_expected_type(key, setting_types[key])}."

    cause = f" ({str(error.__cause__).splitlines()[0]})" if error.__cause__ else ""
    return f"{message}{cause}; see --help."


def _format_expected_type(key: str, setting_type: Any) -> str:
    if setting_type is list:
        return f"{key} takes a list in brackets, as in {format_override(key, LIST_EXAMPLES.get(key, ['a', 'b']))}"
    if setting_type is dict:
        return f"{key} is a group; add one entry at a time, as in +{key}.depth=3"
    if is_dataclass(setting_type):
        return f"{key} is a group; set one of {', '.join(f'{key}.{field.name}' for field in fields(setting_type))}"
    return f"{key} takes {TYPE_DESCRIPTIONS[setting_type]}"


def _format_syntax_remedy(override: str, setting_types: dict[str, Any]) -> str:
    quoted_override = _quote_override(override, setting_types)
    if quoted_override:
        return f"it needs inner quotes: {quoted_override}"
    if override.startswith(tuple(f"{key}=" for key in COLUMN_MAPPING_KEYS)):
        return "quote the values, and give a column by its index from 0 if its name has punctuation or accents."
    return "write key=value, with inner quotes around strings."


def _quote_override(override: str, setting_types: dict[str, Any]) -> str | None:
    """Return `override` with the quotes that Hydra needs, or `None` if its intended value is unclear."""
    key, separator, value = override.partition("=")
    if separator and setting_types.get(key) is str:
        return format_override(key, value)
    if setting_types.get(key) is list and re.fullmatch(r"\[[^'\"{]*\]", value):
        return format_override(key, [item.strip() for item in value[1:-1].split(",")])
    if key in COLUMN_MAPPING_KEYS and re.fullmatch(r"\{[^'\"\[]*\}", value):
        entries = (entry.partition(":") for entry in value[1:-1].split(","))
        mapping = {name.strip(): item.strip() for name, _, item in entries}
        if all(map(UNQUOTED_KEY_PATTERN.fullmatch, mapping)):
            return format_override(key, mapping)
    return None
