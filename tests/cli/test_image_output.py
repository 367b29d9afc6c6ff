"""Transparency from image files to samples, and directories of PNG samples."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import ifsgen
from ifsgen import data
from ifsgen.config import DataConfig


def write_sprites(directory, count, transparent_count):
    """Write white rectangles on an opaque black background, or on a transparent one for the first few."""
    rng = np.random.default_rng(0)
    directory.mkdir()
    for index in range(count):
        image = np.zeros((8, 8, 4), np.uint8)
        image[..., 3] = 0 if index < transparent_count else 255
        top, left = rng.integers(1, 4, 2)
        bottom, right = rng.integers(5, 8, 2)
        image[top:bottom, left:right] = 255
        Image.fromarray(image).save(directory / f"{index:03}.png")


def list_file_names(directory):
    return sorted(path.name for path in Path(directory).iterdir())


@pytest.mark.parametrize(("transparent_count", "corner_pixel"), [(0, [0]), (1, [255]), (2, [255, 255, 255, 0])])
def test_the_alpha_channel_is_kept_unless_transparency_is_rare(transparent_count, corner_pixel, tmp_path):
    write_sprites(tmp_path / "sprites", 101, transparent_count)
    images = data.load(DataConfig("images", str(tmp_path / "sprites")), 0).values
    assert images[0, 0, 0].tolist() == corner_pixel


def test_transparent_sprites_are_sampled_to_a_directory_of_pngs(command, tmp_path):
    write_sprites(tmp_path / "sprites", 80, 80)
    settings = ("autoencoder.steps=40", "autoencoder.width=8", "autoencoder.latent=4", "train.steps=2")
    assert command("train", "data=images", "data.path=sprites", "report.show_data=true", "out=run", *settings)[0] == 0
    assert Image.open("run/samples.png").mode == "RGBA"
    assert "its reconstruction" in Path("run/report.html").read_text()
    result = json.loads(Path("run/bound.json").read_text())
    assert len(result["verdict"]) == 5
    assert "larger source of error" in result["verdict"][0]
    assert result["limit"]["images"] >= 8

    assert command("sample", "run=run", "out=pngs/", "n=12", "seed=1")[0] == 0
    images = np.stack([Image.open(path) for path in sorted(Path("pngs").iterdir())])
    assert np.array_equal(images, ifsgen.load("run").sample(12, seed=1))
    assert images[:, 0, 0, 3].mean() < 64  # the corner is transparent
    assert images[:, 4, 4].mean() > 192  # the center is opaque white

    # Only a successful command with overwrite=true replaces the samples, and it keeps other files.
    Path("pngs/mine.png").touch()
    assert "is not empty" in command("sample", "run=run", "out=pngs", "n=2")[2]
    assert command("sample", "run=run", "out=pngs/", "n=0", "overwrite=true")[0] != 0
    assert len(list_file_names("pngs")) == 13
    assert command("sample", "run=run", "out=pngs/", "n=2", "overwrite=true")[0] == 0
    assert list_file_names("pngs") == ["mine.png", "sample_00000.png", "sample_00001.png"]

    assert command("sample", "run=run", "out=steps.gif", "n=4")[0] == 0


def test_points_are_not_written_to_a_directory(command, moons):
    ifsgen.fit(moons[:200], train={"steps": 0}, out="run")
    assert "these samples are points" in command("sample", "run=run", "out=pngs/")[2]
    assert not Path("pngs").exists()
