"""`data=images`: directories of image files, and array files of images."""

import struct
import zlib

import numpy as np
import pytest
from PIL import Image
from PIL.ExifTags import Base as Tag

from ifsgen.config import DataConfig
from ifsgen.data import arrays, load
from ifsgen.data.images import conversion
from ifsgen.errors import IfsgenError
from tests.helpers.files import write_file

IMAGES = np.random.default_rng(0).integers(0, 256, (6, 32, 32, 3), dtype=np.uint8)

# An image with a white top right corner, and how it is stored for each EXIF orientation.
CORNER_IMAGE = np.zeros((40, 20), np.uint8)
CORNER_IMAGE[:8, -8:] = 255
STORED_IMAGE_BY_ORIENTATION = {
    1: CORNER_IMAGE,
    2: CORNER_IMAGE[:, ::-1],
    3: CORNER_IMAGE[::-1, ::-1],
    4: CORNER_IMAGE[::-1],
    5: CORNER_IMAGE.T,
    6: np.rot90(CORNER_IMAGE),
    7: CORNER_IMAGE[::-1, ::-1].T,
    8: np.rot90(CORNER_IMAGE, -1),
}


def load_images(path, **settings):
    return load(DataConfig(name="images", path=str(path), **settings), 0)


def create_exif(orientation):
    exif = Image.Exif()
    exif[Tag.Orientation] = orientation
    return exif


def encode_grayscale_tiff(pixel_bytes, bit_depth, white_is_zero):
    """Return a TIFF of 4×4 pixels, in a form that Pillow does not write."""
    tags = {
        Tag.ImageWidth: 4,
        Tag.ImageLength: 4,
        Tag.BitsPerSample: bit_depth,
        Tag.Compression: 1,
        Tag.PhotometricInterpretation: 0 if white_is_zero else 1,
        Tag.StripOffsets: 122,
        Tag.SamplesPerPixel: 1,
        Tag.RowsPerStrip: 4,
        Tag.StripByteCounts: len(pixel_bytes),
    }
    entries = b"".join(struct.pack("<HHII", tag, 4, 1, value) for tag, value in tags.items())
    return b"II*\0" + struct.pack("<IH", 8, len(tags)) + entries + bytes(4) + pixel_bytes


def encode_16_bit_color_png(level):
    """Return a gray RGB PNG of 4×4 pixels with 16 bits per channel, which Pillow does not write."""
    rows = (b"\0" + struct.pack(">H", level) * 12) * 4
    payloads = [b"IHDR" + struct.pack(">IIBBBBB", 4, 4, 16, 2, 0, 0, 0), b"IDAT" + zlib.compress(rows), b"IEND"]
    chunks = [struct.pack(">I", len(data) - 4) + data + struct.pack(">I", zlib.crc32(data)) for data in payloads]
    return b"\x89PNG\r\n\x1a\n" + b"".join(chunks)


def test_nested_directory_skips_hidden_files_other_files_and_symlink_loops(tmp_path):
    for index, image in enumerate(IMAGES):
        write_file(tmp_path / f"class {index // 2}" / f"{index}.PNG", Image.fromarray(image))
    for name in ["labels.txt", ".DS_Store", "._0.png", "__MACOSX/0.png", ".cache/0.png"]:
        write_file(tmp_path / name, b"not an image")
    (tmp_path / "loop").symlink_to(tmp_path)

    dataset = load_images(tmp_path)
    np.testing.assert_array_equal(dataset.values, IMAGES)
    assert len(dataset.notes) == 2
    assert "1 file" in dataset.notes[1]
    assert "labels.txt" in dataset.notes[1]


def test_every_image_mode_is_converted_to_its_displayed_color(tmp_path):
    red_image = Image.new("RGB", (20, 20), (255, 0, 0))
    write_file(tmp_path / "0.png", Image.fromarray(np.full((30, 20), 100 * 257, np.uint16)))
    write_file(tmp_path / "1.gif", red_image.quantize())
    write_file(tmp_path / "2.png", Image.new("RGBA", (9, 40), (0, 0, 0, 0)))
    write_file(tmp_path / "3.jpg", red_image.convert("CMYK"))
    write_file(tmp_path / "4.tif", Image.new("F", (20, 20), 0.2))
    write_file(tmp_path / "5.bmp", Image.new("1", (20, 20), 1))

    dataset = load_images(tmp_path, size=8)
    expected_colors = [[100] * 3, [255, 0, 0], [0] * 3, [255, 0, 0], [51] * 3, [255] * 3]
    np.testing.assert_allclose(dataset.values[:, 4, 4, :3], expected_colors, atol=2)
    assert dataset.values[:, 4, 4, 3].tolist() == [255, 255, 0, 255, 255, 255]
    assert "to 8×8" in dataset.notes[-1]


def test_default_size_follows_the_exif_orientation_and_grayscale_has_one_channel(tmp_path):
    image = np.zeros((400, 200), np.uint8)
    image[:200] = 255
    write_file(tmp_path / "a.jpg", Image.fromarray(np.rot90(image)), exif=create_exif(6))

    values = load_images(tmp_path).values
    assert values.shape == (1, 64, 32, 1)
    assert values[0, :28].min() > 240
    assert values[0, 36:].max() < 15


@pytest.mark.parametrize(
    ("suffix", "save_options"),
    [("tif", {}), ("tif", {"compression": "tiff_lzw"}), ("png", {}), ("jpg", {}), ("webp", {}), ("avif", {})],
)
def test_every_exif_orientation_is_applied(tmp_path, suffix, save_options):
    for orientation, stored_image in STORED_IMAGE_BY_ORIENTATION.items():
        path = tmp_path / f"{orientation}.{suffix}"
        write_file(path, Image.fromarray(stored_image), exif=create_exif(orientation), **save_options)

    dataset = load_images(tmp_path)
    np.testing.assert_array_equal(dataset.values[..., 0] > 128, [CORNER_IMAGE > 128] * 8)
    assert dataset.notes == []


def test_malformed_exif_tag_is_ignored(tmp_path):
    orientation_entry = struct.pack("<HHII", Tag.Orientation, 3, 1, 6)
    text_resolution_entry = struct.pack("<HHI4s", Tag.XResolution, 2, 3, b"72")
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + orientation_entry + text_resolution_entry + bytes(4)
    write_file(tmp_path / "a.jpg", Image.fromarray(STORED_IMAGE_BY_ORIENTATION[6]), exif=exif)
    np.testing.assert_array_equal(load_images(tmp_path).values[0, ..., 0] > 128, CORNER_IMAGE > 128)


@pytest.mark.parametrize(
    ("suffix", "dtype", "bit_depth"),
    [("png", "u2", 8), ("png", "u2", 12), ("png", "u2", 16), ("tif", "u2", 10), ("tif", "i4", 8), ("tif", "i4", 31)],
)
def test_images_are_scaled_by_the_bit_depth_that_the_whole_set_uses(tmp_path, suffix, dtype, bit_depth):
    for index, level in enumerate([2**bit_depth // 32, 2**bit_depth - 1]):
        write_file(tmp_path / f"{index}.{suffix}", Image.fromarray(np.full((4, 4), level, dtype)))

    dataset = load_images(tmp_path)
    assert dataset.values[:, 0, 0, 0].tolist() == [8, 255]
    has_note = f"{bit_depth}-bit" in " ".join(dataset.notes)
    assert has_note == (bit_depth != 16)


def test_tiffs_that_declare_their_scale_are_read_at_that_scale(tmp_path):
    write_file(tmp_path / "0.tif", encode_grayscale_tiff(b"\xff" * 24, 12, white_is_zero=False))
    write_file(tmp_path / "1.tif", encode_grayscale_tiff(bytes(32), 16, white_is_zero=True))
    write_file(tmp_path / "2.tif", encode_grayscale_tiff(struct.pack("<H", 55 * 257) * 16, 16, white_is_zero=True))
    write_file(tmp_path / "3.tif", encode_grayscale_tiff(b"\xff" * 64, 32, white_is_zero=False))
    assert load_images(tmp_path).values[:, 0, 0, 0].tolist() == [255, 255, 200, 255]


def test_16_bit_color_is_rejected_if_the_whole_set_uses_only_12_bits(tmp_path):
    write_file(tmp_path / "0.png", encode_16_bit_color_png(4095))
    with pytest.raises(IfsgenError, match="12 of its 16 bits"):
        load_images(tmp_path)

    write_file(tmp_path / "1.png", encode_16_bit_color_png(65535))
    assert load_images(tmp_path).values[:, 0, 0, 0].tolist() == [15, 255]


def test_directory_without_a_readable_image_is_rejected(tmp_path):
    with pytest.raises(IfsgenError, match="holds no images"):
        load_images(tmp_path)

    write_file(tmp_path / "empty.jpg", b"")
    with pytest.raises(IfsgenError, match="no image in"):
        load_images(tmp_path, missing="drop")


def test_damaged_images_are_named_and_dropped_only_on_request(tmp_path):
    write_file(tmp_path / "empty.jpg", b"")
    write_file(tmp_path / "good.png", Image.fromarray(IMAGES[0]))
    write_file(tmp_path / "truncated.png", (tmp_path / "good.png").read_bytes()[:500])
    with pytest.raises(IfsgenError, match=r"empty.jpg.*truncated.png.*data.missing=drop"):
        load_images(tmp_path)

    dataset = load_images(tmp_path, missing="drop")
    np.testing.assert_array_equal(dataset.values, IMAGES[:1])
    assert dataset.dropped_rows == [0, 2]
    assert "Dropped 2 unreadable images" in dataset.notes[0]


@pytest.mark.parametrize("name", ["directory", "archive.npz", "floats.npy"])
def test_large_dataset_is_memory_mapped_from_an_unlinked_file(tmp_path, monkeypatch, name):
    for index, image in enumerate(IMAGES):
        write_file(tmp_path / "directory" / f"{index}.png", Image.fromarray(image))
    np.savez_compressed(tmp_path / "archive.npz", images=IMAGES, labels=[0])
    np.save(tmp_path / "floats.npy", IMAGES.transpose(0, 3, 1, 2) / 255)

    temporary_directory = tmp_path / "temporary"
    temporary_directory.mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(temporary_directory))
    monkeypatch.setattr(conversion, "MAX_IN_MEMORY_BYTES", 0)
    monkeypatch.setattr(arrays, "MAX_IN_MEMORY_BYTES", 0)

    values = load_images(tmp_path / name).values
    assert isinstance(values, np.memmap)
    assert not values.flags.writeable
    np.testing.assert_array_equal(values, IMAGES)
    assert list(temporary_directory.iterdir()) == []


def test_dataset_larger_than_the_temporary_disk_is_rejected():
    with pytest.raises(IfsgenError, match="TMPDIR"):
        conversion.concatenate_images([], (10**9, 1024, 1024, 3), "the data")


def test_array_file_is_resized_and_nan_images_are_dropped_only_on_request(tmp_path):
    images = np.full((4, 16, 20, 5), 0.2)
    images[2, 0, 0, 0] = np.nan
    np.save(tmp_path / "a.npy", images)
    with pytest.raises(IfsgenError, match=r"1 image with NaN.*row 2"):
        load_images(tmp_path / "a.npy")

    dataset = load_images(tmp_path / "a.npy", size=8, missing="drop")
    np.testing.assert_array_equal(dataset.values, np.full((3, 8, 8, 5), 51))
    assert len(dataset.notes) == 2
