"""The registry of data sources, the generated sources, and the validation of `data.*` settings."""

import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from ifsgen.config import DataConfig
from ifsgen.data import Dataset, DataSource, from_array, load, register_source, registry, resolve_data_path
from ifsgen.errors import IfsgenError


@pytest.fixture
def isolated_sources(monkeypatch):
    """Discard the sources that a test registers."""
    monkeypatch.setattr(registry, "SOURCES", dict(registry.SOURCES))


def read_waveforms(config, seed):
    return Dataset(np.loadtxt(resolve_data_path(config), ndmin=2) + seed, kind="waveforms")


def test_import_loads_no_heavy_library():
    code = "import sys, ifsgen.data; sys.exit(bool({'torch', 'pandas', 'sklearn', 'pyarrow'} & set(sys.modules)))"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_default_source_is_digits_as_uint8_images():
    dataset = load(DataConfig(), 0)
    assert dataset.kind == "images"
    assert dataset.values.shape == (1797, 8, 8, 1)
    assert dataset.values.dtype == np.uint8
    assert dataset.values.max() == 255


@pytest.mark.parametrize(
    ("settings", "map_count"), [({"name": "moons"}, None), ({"name": "fractal", "system": "sierpinski"}, 3)]
)
def test_seed_determines_generated_points(settings, map_count):
    config = DataConfig(points=200, **settings)
    dataset = load(config, 1)
    assert dataset.kind == "points"
    assert dataset.values.shape == (200, 2)
    assert dataset.values.dtype == np.float64
    assert dataset.map_count == map_count
    assert load(config, 1).compute_fingerprint() == dataset.compute_fingerprint()
    assert load(config, 2).compute_fingerprint() != dataset.compute_fingerprint()


@pytest.mark.parametrize(
    ("data", "kind"),
    [
        (np.eye(3), "table"),
        (np.zeros((2, 4, 4)), "images"),
        (Image.fromarray(np.pad(np.eye(60, dtype=bool), 9)), "fractal_image"),
    ],
)
def test_reader_states_the_kind_of_data(data, kind):
    assert from_array(data).kind == kind


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"name": "unknown"}, "choose among digits"),
        ({"path": "a.csv"}, "data.path does nothing for data=digits.*data=points or data=images"),
        ({"name": "points"}, "add data.path"),
        ({"name": "points", "path": "no/such.csv"}, "does not exist"),
        ({"name": "points", "path": "."}, "is a directory"),
        ({"name": "points", "missing": "fill"}, "error or drop"),
        ({"name": "fractal"}, "add data.system"),
        ({"name": "moons", "points": 10**12}, "data.points"),
        ({"name": "moons", "noise": -1.0}, "data.noise"),
        ({"size": 0}, "data.size"),
    ],
)
def test_invalid_settings_are_rejected(settings, message):
    with pytest.raises(IfsgenError, match=message):
        load(DataConfig(**settings), 0)


def test_registered_source_is_loaded_and_owns_its_settings(isolated_sources, tmp_path):
    path = tmp_path / "a.txt"
    path.write_text("1 2 3")
    register_source(DataSource("waveforms", read_waveforms, settings=("path",)))

    dataset = load(DataConfig("waveforms", str(path)), seed=10)
    assert dataset.kind == "waveforms"
    assert dataset.values.tolist() == [[11, 12, 13]]
    with pytest.raises(IfsgenError, match=r"data\.size does nothing for data=waveforms"):
        load(DataConfig("waveforms", str(path), size=8), 0)
    with pytest.raises(IfsgenError, match="or data=waveforms"):
        load(DataConfig("moons", str(path)), 0)


@pytest.mark.parametrize(
    ("name", "settings", "message"), [("moons", (), "built-in"), ("waveforms", ("pth",), "unknown setting 'pth'")]
)
def test_invalid_source_is_not_registered(isolated_sources, name, settings, message):
    with pytest.raises(IfsgenError, match=message):
        register_source(DataSource(name, read_waveforms, settings))
