"""Sample files hold exactly the values that were written, and unsuitable formats are rejected."""

import numpy as np
import pytest
import trimesh

from ifsgen.config import DataConfig
from ifsgen.data import Schema, load, write_samples
from ifsgen.data.tabular.schema import Column
from ifsgen.errors import IfsgenError

POINTS = np.random.default_rng(0).normal(size=(100, 2)) * [1e-6, 1e6]
# Map coordinates, which float32 would round.
MAP_POINTS = np.random.default_rng(0).random((60, 3)) * 10 + [512_000, 5_403_000, 200]
IMAGES = np.arange(96, dtype=np.uint8).reshape(2, 4, 4, 3)


def load_points(path):
    return load(DataConfig(name="points", path=str(path)), 0)


@pytest.mark.parametrize("suffix", [".npy", ".csv", ".tsv", ".parquet"])
def test_points_round_trip_exactly(tmp_path, suffix):
    path = tmp_path / f"samples{suffix}"
    columns = ["größe, in m", 'the "y"']
    write_samples(path, np.array_split(POINTS, 3), 100, Schema.from_names(columns, 2))

    dataset = load_points(path)
    np.testing.assert_array_equal(dataset.values, POINTS)
    assert dataset.columns == (None if suffix == ".npy" else columns)


def test_column_names_that_look_like_formulas_are_escaped(tmp_path):
    write_samples(tmp_path / "a.csv", [POINTS], 100, Schema.from_names(["=1+1", "@a"], 2))
    assert (tmp_path / "a.csv").read_text().startswith("'=1+1,'@a\n")


def test_images_round_trip_exactly(tmp_path):
    write_samples(tmp_path / "a.npy", [IMAGES, IMAGES], 4, None)
    np.testing.assert_array_equal(np.load(tmp_path / "a.npy"), np.concatenate([IMAGES, IMAGES]))


@pytest.mark.parametrize(
    ("file_name", "message"), [("b.csv", "are images"), ("b.xlsx", "cannot be written"), ("no/b.npy", "cannot write")]
)
def test_unsuitable_path_is_rejected_before_the_second_chunk(tmp_path, file_name, message):
    chunks = iter([IMAGES] * 3)
    with pytest.raises(IfsgenError, match=message):
        write_samples(tmp_path / file_name, chunks, 6, None)
    assert len(list(chunks)) >= 2
    assert not (tmp_path / file_name).exists()


@pytest.mark.parametrize("file_name", ["a.ply", "a.XYZ"])
@pytest.mark.parametrize("dim", [2, 3])
def test_point_cloud_round_trips_exactly_with_zero_for_a_missing_z(tmp_path, file_name, dim):
    path = tmp_path / file_name
    points = MAP_POINTS[:, :dim]
    write_samples(path, np.array_split(points, 4), 60, None)

    expected = np.pad(points, ((0, 0), (0, 3 - dim)))
    np.testing.assert_array_equal(trimesh.load(path).vertices, expected)
    np.testing.assert_array_equal(load_points(path).values, expected)


@pytest.mark.parametrize(
    ("shape", "schema", "message"),
    [
        ((5, 4), None, "4 columns"),
        ((5, 2), Schema([Column("a"), Column("b", "category", levels=["no", "yes"])]), "text, dates or missing values"),
        ((5, 2, 2, 1), None, "images"),
    ],
)
def test_only_numeric_points_can_be_written_as_a_point_cloud(tmp_path, shape, schema, message):
    with pytest.raises(IfsgenError, match=message):
        write_samples(tmp_path / "a.ply", [np.zeros(shape)], 5, schema)
