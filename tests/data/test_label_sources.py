"""The labels that data sources provide."""

import gzip
import json
import pickle
import struct

import numpy as np
import pytest
from PIL import Image

from ifsgen import data
from ifsgen.config import DataConfig

IDX_IMAGES_MAGIC = 0x803
IDX_LABELS_MAGIC = 0x801
STYLEGAN_NAMES = ["00000/img00000000.png", "00000/img00000999.png", "00001/img00001000.png"]


def load_label_names(config):
    """Return the label of each row of the dataset, or None if it has no labels."""
    labels = data.load(config, 0).labels
    return None if labels is None else [labels.names[index] for index in labels.indices]


@pytest.mark.parametrize(("source", "shape"), [("points", (4, 2)), ("images", (4, 5, 5))])
def test_the_labels_of_an_npz_archive_are_dropped_with_their_rows_or_ignored_if_invalid(source, shape, tmp_path):
    values = np.random.default_rng(0).random(shape)
    values[1] = np.nan
    config = DataConfig(source, str(tmp_path / "data.npz"), missing="drop")
    np.savez(config.path, **{source: values}, labels=["d", "c", "b", "a"])
    assert load_label_names(config) == ["d", "b", "a"]

    np.savez(config.path, **{source: values}, labels=np.eye(4))
    dataset = data.load(config, 0)
    assert dataset.labels is None
    assert "Ignored the labels" in dataset.notes[-1]


def test_class_directories_provide_labels_unless_an_image_is_outside_them(tmp_path):
    for name in "train/cat/0.png", "train/cat/more/1.png", "train/dog/0.png", "train/dog/1.png":
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (4, 4)).save(path)
    (tmp_path / "train/cat/0.png").write_bytes(b"corrupt")
    config = DataConfig("images", str(tmp_path), missing="drop")
    assert load_label_names(config) == ["cat", "dog", "dog"]

    Image.new("L", (4, 4)).save(tmp_path / "train/unclassified.png")
    assert load_label_names(config) is None


def write_blank_images(directory, names):
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (4, 4)).save(directory / name)


@pytest.mark.parametrize("data_path", [".", "..", "../stylegan"])
def test_dataset_json_provides_labels(data_path, tmp_path, monkeypatch):
    directory = tmp_path / "stylegan"
    write_blank_images(directory, STYLEGAN_NAMES)
    entries = list(zip(STYLEGAN_NAMES, [7, 3, 7], strict=True))
    (directory / "dataset.json").write_text(json.dumps({"labels": entries[::-1]}))
    monkeypatch.chdir(directory)
    config = DataConfig("images", data_path, missing="drop")
    assert load_label_names(config) == [7, 3, 7]
    assert not any("Skipped" in note for note in data.load(config, 0).notes)

    (directory / STYLEGAN_NAMES[0]).write_bytes(b"corrupt")
    assert load_label_names(config) == [3, 7]


@pytest.mark.parametrize(
    ("content", "note"),
    [
        ('{"labels": null}', ""),
        ('{"labels": [', "no valid list of labels"),
        ("[]", "no valid list of labels"),
        (json.dumps({"labels": [[STYLEGAN_NAMES[0], 1]]}), "no label for '00000/img00000999.png'"),
        (json.dumps({"labels": [[name, [0.5, 0.5]] for name in STYLEGAN_NAMES]}), "labels have shape (3, 2)"),
    ],
    ids=["null", "truncated", "other_format", "incomplete", "vectors"],
)
def test_dataset_json_without_valid_labels_provides_none(content, note, tmp_path):
    write_blank_images(tmp_path, STYLEGAN_NAMES)
    (tmp_path / "dataset.json").write_text(content)
    dataset = data.load(DataConfig("images", str(tmp_path)), 0)
    assert dataset.labels is None
    assert len(dataset.notes) == bool(note)
    assert note in "".join(dataset.notes)


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (STYLEGAN_NAMES, None),
        (["00000/00000.png", "01000/01000.png"], None),
        (["00000/00000.png", "00001/00000.png"], ["00000", "00001"]),
        (["cat/00000/img00000000.png", "dog/00000/img00000000.png"], ["cat", "dog"]),
    ],
)
def test_shards_provide_no_labels_but_numbered_classes_do(names, expected, tmp_path):
    write_blank_images(tmp_path, names)
    assert load_label_names(DataConfig("images", str(tmp_path))) == expected


def test_mnist_provides_labels_if_its_label_file_exists(tmp_path):
    config = DataConfig("mnist", root=str(tmp_path))
    two_images = struct.pack(">4I", IDX_IMAGES_MAGIC, 2, 2, 2) + bytes(8)
    (tmp_path / "train-images-idx3-ubyte.gz").write_bytes(gzip.compress(two_images))
    assert load_label_names(config) is None

    two_labels = struct.pack(">2I2B", IDX_LABELS_MAGIC, 2, 7, 3)
    (tmp_path / "train-labels-idx1-ubyte.gz").write_bytes(gzip.compress(two_labels))
    assert load_label_names(config) == [7, 3]


def test_cifar10_provides_class_names(tmp_path):
    for batch_number in range(1, 6):
        batch = {"batch_label": "training", "labels": [batch_number, 0], "data": np.ones((2, 3072), np.uint8)}
        (tmp_path / f"data_batch_{batch_number}").write_bytes(pickle.dumps(batch, protocol=2 + batch_number % 3))
    assert load_label_names(DataConfig("cifar10", root=str(tmp_path)))[4:7] == ["cat", "airplane", "deer"]


def test_digits_provides_labels():
    assert load_label_names(DataConfig("digits"))[:3] == [0, 1, 2]
