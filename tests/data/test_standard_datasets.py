"""MNIST, Fashion-MNIST, CIFAR-10 and CelebA, read from small synthetic files in their real layouts."""

import gzip
import io
import pickle
import socket
import struct
import sys
import tarfile
import urllib.request
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from ifsgen.config import DataConfig
from ifsgen.data import load
from ifsgen.errors import IfsgenError
from tests.helpers.files import write_file

IMAGES = np.random.default_rng(0).integers(0, 256, (6, 32, 32, 3), dtype=np.uint8)


def load_dataset(name, root, **settings):
    return load(DataConfig(name=name, root=str(root), **settings), 0)


def encode_idx(images):
    return struct.pack(">4I", 0x803, *images.shape) + images.tobytes()


@pytest.mark.parametrize(
    ("name", "relative_path"),
    [
        ("mnist", "MNIST/raw/train-images-idx3-ubyte"),
        ("mnist", "train-images.idx3-ubyte"),
        ("fashion_mnist", "FashionMNIST/raw/train-images-idx3-ubyte.gz"),
    ],
)
def test_idx_file_is_read_in_each_layout_unless_truncated(tmp_path, name, relative_path):
    content = encode_idx(IMAGES[..., 0])
    if relative_path.endswith(".gz"):
        content = gzip.compress(content)
    write_file(tmp_path / relative_path, content)
    np.testing.assert_array_equal(load_dataset(name, tmp_path).values, IMAGES[..., :1])

    write_file(tmp_path / relative_path, content[:-100])
    with pytest.raises(IfsgenError, match="is damaged"):
        load_dataset(name, tmp_path)


@pytest.mark.parametrize(
    ("name", "mean_level", "other_name"), [("mnist", 33, "fashion_mnist"), ("fashion_mnist", 73, "mnist")]
)
def test_idx_file_in_the_root_is_identified_by_its_mean(tmp_path, monkeypatch, name, mean_level, other_name):
    def fail_download(root, download):
        raise OSError("offline")

    monkeypatch.setattr("torchvision.datasets.MNIST", fail_download)
    monkeypatch.setattr("torchvision.datasets.FashionMNIST", fail_download)
    write_file(tmp_path / "train-images-idx3-ubyte", encode_idx(np.full((6, 32, 32), mean_level, np.uint8)))

    np.testing.assert_array_equal(load_dataset(name, tmp_path).values, mean_level)
    with pytest.raises(IfsgenError, match=r"MNIST is not in .*offline"):
        load_dataset(other_name, tmp_path)


def test_cifar10_is_read_without_unpickling(tmp_path):
    class FailsWhenUnpickled:
        def __reduce__(self):
            return int, ("not an integer",)

    directory = tmp_path / "a" / "cifar-10-batches-py"
    batch_names = [*(f"data_batch_{number}" for number in range(1, 6)), "test_batch"]
    for index, name in enumerate(batch_names):
        batch = {"data": IMAGES[index].transpose(2, 0, 1).reshape(1, -1), "labels": FailsWhenUnpickled()}
        write_file(directory / name, pickle.dumps(batch, protocol=2 + index % 3))
    with tarfile.open(tmp_path / "cifar-10-python.tar.gz", "w:gz") as archive:
        archive.add(directory, directory.name)

    for root in [tmp_path, directory.parent, directory]:
        np.testing.assert_array_equal(load_dataset("cifar10", root).values, IMAGES[:5])


def test_absent_celeba_raises_an_error_that_names_its_files(tmp_path):
    with pytest.raises(IfsgenError, match=r"img_align_celeba.*list_eval_partition"):
        load_dataset("celeba", tmp_path)


@pytest.mark.parametrize(
    ("image_directory", "partition_path", "header", "separator"),
    [
        ("celeba/img_align_celeba", "celeba/list_eval_partition.txt", "", " "),
        ("img_align_celeba/img_align_celeba", "list_eval_partition.csv", "image_id,partition\n", ","),
    ],
    ids=["torchvision", "kaggle"],
)
def test_celeba_training_partition_is_read(tmp_path, image_directory, partition_path, header, separator):
    partition_text = header
    for index, partition in enumerate([0, 1, 0, 2]):
        write_file(tmp_path / image_directory / f"{index:06}.jpg", Image.new("RGB", (178, 218), (50 * index, 0, 200)))
        partition_text += f"{index:06}.jpg{separator}{partition}\r\n"
    write_file(tmp_path / partition_path, partition_text.encode())

    values = load_dataset("celeba", tmp_path).values
    assert values.shape == (2, 64, 64, 3)
    np.testing.assert_allclose(values[:, 0, 0, 0], [0, 100], atol=3)

    (tmp_path / image_directory / "000002.jpg").unlink()
    with pytest.raises(IfsgenError, match=r"lacks 1 training image \(000002.jpg"):
        load_dataset("celeba", tmp_path)
    np.testing.assert_array_equal(load_dataset("celeba", tmp_path, missing="drop").values, values[:1])


@pytest.mark.parametrize("name", ["mnist", "fashion_mnist", "cifar10"])
@pytest.mark.parametrize("failure", ["timeout", "quota page"])
def test_failed_download_names_the_file_and_leaves_nothing(tmp_path, monkeypatch, capfd, name, failure):
    timeouts = []

    def open_fake_url(request):
        timeouts.append(socket.getdefaulttimeout())
        if failure == "timeout":
            raise TimeoutError("timed out")
        response = io.BytesIO(b"<html>Quota exceeded</html>")
        response.url = None
        response.length = len(response.getvalue())
        return response

    monkeypatch.setattr(urllib.request, "urlopen", open_fake_url)
    with pytest.raises(IfsgenError, match=r"could not be downloaded.*get \S+\.gz from .* put it in .*root"):
        load_dataset(name, tmp_path / "root")

    assert set(timeouts) == {20}
    assert socket.getdefaulttimeout() is None
    assert list(tmp_path.iterdir()) == []
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("name", "class_name"), [("mnist", "MNIST"), ("fashion_mnist", "FashionMNIST"), ("cifar10", "CIFAR10")]
)
def test_absent_dataset_is_an_error_if_downloads_are_not_allowed(tmp_path, monkeypatch, name, class_name):
    monkeypatch.setattr(f"torchvision.datasets.{class_name}", lambda *_, **__: pytest.fail("a download was started"))
    with pytest.raises(IfsgenError, match=rf"{class_name} is not in .*; get \S+\.gz from"):
        load(DataConfig(name, root=str(tmp_path)), 0, allow_download=False)
    assert list(tmp_path.iterdir()) == []


def test_download_is_cached(tmp_path, monkeypatch):
    download_roots = []

    def download_fake_mnist(root, download):
        download_roots.append(root)
        print("progress", file=sys.stderr)
        write_file(Path(root, "MNIST/raw/train-images-idx3-ubyte.gz"), gzip.compress(encode_idx(IMAGES[..., 0])))

    monkeypatch.setattr("torchvision.datasets.MNIST", download_fake_mnist)
    for _ in range(2):
        np.testing.assert_array_equal(load_dataset("mnist", tmp_path).values, IMAGES[..., :1])
    assert len(download_roots) == 1
