"""The data sources that come with ifsgen. Each reader here picks the file reader that suits its settings."""

import os
from functools import partial
from pathlib import Path

import numpy as np

from ifsgen.config import DataConfig
from ifsgen.data import arrays, point_clouds
from ifsgen.data.data_source import DataSource, resolve_data_path
from ifsgen.data.dataset import Dataset
from ifsgen.data.fractal_image.reader import read_fractal_image
from ifsgen.data.images import standard_datasets
from ifsgen.data.images.decoding import has_image_suffix
from ifsgen.data.images.directories import read_image_directory
from ifsgen.data.tabular import frames, table_files
from ifsgen.errors import IfsgenError


def generate_moons(config: DataConfig, seed: int) -> Dataset:
    """Sample two interleaved half circles with Gaussian noise."""
    from sklearn.datasets import make_moons

    points, _ = make_moons(config.points, noise=config.noise, random_state=seed % 2**32)
    return Dataset(points, kind="points")


def generate_fractal(config: DataConfig, seed: int) -> Dataset:
    """Sample the attractor of the affine system that `config.system` names."""
    if not config.system:
        raise IfsgenError("data=fractal requires a system; add data.system=NAME, such as data.system=sierpinski.")
    from ifsgen.constructor import resolve

    system = resolve(config.system)
    points = np.asarray(system.sample(config.points, seed), dtype=np.float64)
    return Dataset(points, map_count=system.map_count, kind="points")


def read_points(config: DataConfig, seed: int) -> Dataset:
    """Read a NumPy file, a point cloud or a table, according to the suffix of `config.path`."""
    path = resolve_data_path(config)
    _reject_image_file(path, config)
    if path.is_dir():
        raise IfsgenError(
            f"{path} is a directory; set data.path to one file of points, or use data=images for a directory of images."
        )

    if path.suffix.lower() in arrays.ARRAY_SUFFIXES:
        table_files.reject_text_options(path, config)
        return arrays.read_point_array(path, config)
    if point_clouds.is_point_cloud(path, config):
        return point_clouds.read_point_cloud(path, config)
    frame, table = table_files.read_table(path, config)
    return frames.build_dataset(frame, table, config.missing)


def read_images(config: DataConfig, seed: int) -> Dataset:
    """Read a directory of image files, or a NumPy file of images."""
    path = resolve_data_path(config)
    _reject_image_file(path, config)
    if path.is_dir():
        return read_image_directory(path, config.size, drop_invalid=config.missing == "drop")
    if path.suffix.lower() not in arrays.ARRAY_SUFFIXES:
        raise IfsgenError(
            f"{path} is not a set of images; set data.path to a directory (extract an archive first), "
            "or to a .npy or .npz file."
        )
    return arrays.read_image_array(path, config)


def read_picture(config: DataConfig, seed: int) -> Dataset:
    """Read one image of a fractal as the set of its foreground pixels."""
    path = resolve_data_path(config)
    if path.is_dir():
        raise IfsgenError(
            f"{path} is a directory; set data.path to one image file, or use data=images for a directory of images."
        )
    return read_fractal_image(path, config.background)


def read_digits(config: DataConfig, seed: int) -> Dataset:
    return standard_datasets.read_digits(config.size)


def read_mnist(config: DataConfig, seed: int, allow_download: bool = True) -> Dataset:
    return standard_datasets.read_idx_dataset(_resolve_root(config), "MNIST", config.size, allow_download)


def read_fashion_mnist(config: DataConfig, seed: int, allow_download: bool = True) -> Dataset:
    return standard_datasets.read_idx_dataset(_resolve_root(config), "FashionMNIST", config.size, allow_download)


def read_cifar10(config: DataConfig, seed: int, allow_download: bool = True) -> Dataset:
    return standard_datasets.read_cifar10(_resolve_root(config), config.size, allow_download)


def read_celeba(config: DataConfig, seed: int) -> Dataset:
    return standard_datasets.read_celeba(_resolve_root(config), config.size, drop_invalid=config.missing == "drop")


def _resolve_root(config: DataConfig) -> Path:
    return Path(os.path.expanduser(config.root))


def _reject_image_file(path: Path, config: DataConfig) -> None:
    if path.is_file() and has_image_suffix(path):
        raise IfsgenError(f"{path} is a single image, which data={config.name} does not read; use data=picture.")


BUILTIN_SOURCES = (
    DataSource("digits", read_digits, ("size",)),
    DataSource("moons", generate_moons, ("points", "noise")),
    DataSource("fractal", generate_fractal, ("system", "points")),
    DataSource("points", read_points, ("path", "columns", "types", "separator", "decimal", "missing")),
    DataSource("images", read_images, ("path", "size", "missing")),
    DataSource("picture", read_picture, ("path", "background")),
    DataSource("mnist", read_mnist, ("size",), partial(read_mnist, allow_download=False)),
    DataSource("fashion_mnist", read_fashion_mnist, ("size",), partial(read_fashion_mnist, allow_download=False)),
    DataSource("cifar10", read_cifar10, ("size",), partial(read_cifar10, allow_download=False)),
    DataSource("celeba", read_celeba, ("size", "missing")),
)
