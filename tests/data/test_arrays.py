"""Points and images that are passed from Python, and their fingerprints."""

from decimal import Decimal

import numpy as np
import pandas as pd
import pytest
import torch
from torch.utils.data import Subset, TensorDataset

from ifsgen.data import compute_fingerprint, from_array
from ifsgen.data.arrays import to_numeric_array
from ifsgen.errors import IfsgenError

POINTS = np.random.default_rng(0).normal(size=(100, 2)) * [1e-6, 1e6]
FRAME = pd.DataFrame(POINTS, columns=["a", "b"])


@pytest.mark.parametrize(
    "data",
    [POINTS, POINTS.tolist(), torch.tensor(POINTS, requires_grad=True), FRAME],
    ids=["array", "list", "tensor", "frame"],
)
def test_points_are_read_exactly(data):
    np.testing.assert_array_equal(from_array(data).values, POINTS)


@pytest.mark.parametrize("is_subset", [False, True])
@pytest.mark.parametrize(
    ("fields", "label_names"),
    [
        ([POINTS], None),
        ([POINTS[:, 0], POINTS[:, 1]], None),
        ([POINTS, np.arange(100) % 2], [0, 1]),
        ([POINTS, POINTS], None),
        ([POINTS, POINTS, POINTS], None),
    ],
    ids=["rows", "columns", "labels", "regression_targets", "three_fields"],
)
def test_torch_dataset_of_points_is_read_as_points(fields, label_names, is_subset):
    data = TensorDataset(*map(torch.tensor, fields))
    if is_subset:
        data = Subset(data, range(len(data)))
    dataset = from_array(data)

    np.testing.assert_array_equal(dataset.values, POINTS)
    np.testing.assert_array_equal(to_numeric_array(data), POINTS)
    assert (dataset.labels and dataset.labels.names) == label_names


def test_torch_dataset_of_images_and_labels_is_read_as_labeled_images():
    dataset = from_array(Subset(TensorDataset(torch.rand(4, 3, 8, 8), torch.arange(4)), [3, 1]))
    assert dataset.values.shape == (2, 8, 8, 3)
    assert dataset.labels.indices.tolist() == [1, 0]


def test_frame_keeps_its_column_names():
    assert from_array(FRAME).columns == ["a", "b"]


def test_masked_values_become_nan():
    np.testing.assert_array_equal(from_array(np.ma.masked_equal([1, -999], -999)).values, [[1], [np.nan]])


def test_vector_becomes_one_column():
    np.testing.assert_array_equal(from_array(np.arange(30)).values, np.arange(30)[:, None])


def test_decimal_string_and_boolean_cells_become_numbers():
    frame = pd.DataFrame({"a": [Decimal("1.5")], "b": ["2"], "c": [True]})
    assert from_array(frame).values.tolist() == [[1.5, 2, 1]]


@pytest.mark.parametrize(
    ("input_shape", "expected_shape"),
    [
        ((2, 8, 9), (2, 8, 9, 1)),
        ((2, 8, 9, 3), (2, 8, 9, 3)),
        ((2, 3, 8, 9), (2, 8, 9, 3)),
        ((2, 7, 8, 8), (2, 8, 8, 7)),
        ((2, 8, 8, 20), (2, 8, 8, 20)),
        ((2, 2, 8, 3), (2, 2, 8, 3)),
    ],
)
def test_images_become_uint8_with_channels_last(input_shape, expected_shape):
    expected = np.full(expected_shape, 51, np.uint8)
    for data in [np.full(input_shape, 51, np.uint8), np.full(input_shape, 51), torch.full(input_shape, 0.2)]:
        np.testing.assert_array_equal(from_array(data).values, expected, strict=True)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ([[1, 2], [np.nan, 1], [1, 2], [np.inf, 0]], r"1 row with infinite.*row 3"),
        ([[1, 2], [3]], "equal length"),
        ([], "no points"),
        (["a"], "real numbers"),
        ([1j], "real numbers"),
        ("points.csv", "single str"),
        (np.zeros((2, 4097)), "limit is 4096"),
        (np.zeros((1,) * 5), "5 axes"),
        (np.zeros((1, 2000, 8), np.uint8), "limit is 1024"),
        (np.zeros((2, 5, 12, 16)), "may be N,H,W,C or N,C,H,W"),
        (np.full((2, 8, 8), -1.0), "pixel value -1"),
        (np.full((2, 8, 8), 255.0), "floats from 0 to 1"),
        (pd.DataFrame({"id": [4], "city": ["Oslo"]}), "no column to model, only 'id' .an ID., 'city' .IDs or free"),
        (pd.DataFrame({"x": [1, 2, "oops"]}), "row 2.*'oops'.*types="),
    ],
)
def test_invalid_data_is_rejected(data, message):
    with pytest.raises(IfsgenError, match=message):
        from_array(data)


def test_fingerprint_depends_on_shape_and_values_but_not_on_memory_layout():
    assert compute_fingerprint(np.asfortranarray(POINTS)) == compute_fingerprint(POINTS)
    fingerprints = {compute_fingerprint(values) for values in (POINTS, POINTS.reshape(50, 4), POINTS[::-1])}
    assert len(fingerprints) == 3
