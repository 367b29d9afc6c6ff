"""Conversions of stored settings and metadata that the frozen run directories do not exercise."""

import pytest
import yaml

from ifsgen.config import Config, DataConfig, to_plain_data
from ifsgen.data import Schema
from ifsgen.runtime.migrations import migrate_data_metadata
from ifsgen.runtime.storage import CONFIG_FILE, RunDirectory


def read_stored_config(path, run_format, section, **stored_settings):
    """Read the default config after storing it with `stored_settings` added to one `section`."""
    settings = to_plain_data(Config())
    settings[section] |= stored_settings
    (path / CONFIG_FILE).write_text(yaml.safe_dump({"format": run_format} | settings))
    return RunDirectory(path).read_config()


@pytest.mark.parametrize("run_format", [1, 2])
def test_removed_widening_setting_is_dropped(run_format, tmp_path):
    assert read_stored_config(tmp_path, run_format, "train", widening=0.5) == Config(DataConfig(store=True))


@pytest.mark.parametrize(("source", "expected"), [("moons", None), ("points", "error")])
def test_missing_setting_is_kept_only_for_sources_that_accept_it(source, expected, tmp_path):
    assert read_stored_config(tmp_path, 2, "data", name=source, missing="error").data.missing == expected


def test_column_names_without_schema_become_numeric_columns():
    metadata = migrate_data_metadata({"columns": ["a", "b"]})
    assert Schema.from_json(metadata["schema"]) == Schema.from_names(["a", "b"], 2)
