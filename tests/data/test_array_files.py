"""NumPy files at the limits of their format and of the memory."""

import sys

import numpy as np
import psutil
import pytest

from ifsgen.config import DataConfig
from ifsgen.data import load, write_samples
from ifsgen.data.tabular.schema import Column, Schema
from ifsgen.errors import IfsgenError
from tests.helpers.limits import set_resource_limit

LONG_NAMES = [f"measurement_of_the_sensor_{index:03}" for index in range(256)]


def write_wide_table(path, column_count):
    schema = Schema([Column(name, "category", "str", levels=["a"]) for name in LONG_NAMES[:column_count]])
    write_samples(path, [np.zeros((2, column_count))], 2, schema)


def test_samples_are_written_only_if_numpy_can_load_their_header(tmp_path):
    write_wide_table(tmp_path / "a.npy", 230)
    assert np.load(tmp_path / "a.npy").dtype.names == tuple(LONG_NAMES[:230])
    with pytest.raises(IfsgenError, match=r"header of 1\d,\d+ bytes.*use the suffix \.parquet"):
        write_wide_table(tmp_path / "a.npy", 256)


def test_file_with_a_long_header_is_not_called_damaged(tmp_path):
    np.save(tmp_path / "a.npy", np.zeros(2, [(name, float) for name in LONG_NAMES]))
    with pytest.raises(IfsgenError, match="header over NumPy's limit of 10,000 bytes"):
        load(DataConfig("points", str(tmp_path / "a.npy")), 0)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces ulimit -v")
@pytest.mark.parametrize("suffix", ["npy", "npz"])
def test_array_over_the_address_space_limit_is_reported_as_a_memory_error(suffix, tmp_path):
    path = tmp_path / f"a.{suffix}"
    shape = (96, 1024, 1024)
    if suffix == "npy":
        np.lib.format.open_memmap(path, "w+", np.uint8, shape)  # a sparse file
    else:
        np.savez_compressed(path, images=np.zeros(shape, np.uint8))

    max_bytes = psutil.Process().memory_info().vms + 64 * 2**20
    with pytest.raises(IfsgenError, match="ulimit -v; allow more memory"), set_resource_limit("RLIMIT_AS", max_bytes):
        load(DataConfig("images", str(path)), 0)
