"""Autoencoders that were trained elsewhere: a user's object, and diffusers models."""

import shutil

import numpy as np
import pytest
import torch
from torch.nn import functional as F

import ifsgen
from ifsgen import IfsgenError
from ifsgen.runtime.storage import SPACE_FILE, RunDirectory
from tests.helpers.images import PoolingAutoencoder, make_textured_images

NO_TRAINING = {"steps": 0}
# Small models with a stride of 4, whose `encode` returns codes and not a distribution.
DETERMINISTIC_MODEL_SETTINGS = {
    "AutoencoderTiny": {"num_encoder_blocks": (1, 1, 1), "num_decoder_blocks": (1, 1, 1)},
    "AutoencoderDC": {
        "encoder_layers_per_block": (1, 1, 1),
        "decoder_layers_per_block": (1, 1, 1),
        "encoder_qkv_multiscales": ((), (), ()),
        "decoder_qkv_multiscales": ((), (), ()),
    },
}


@pytest.fixture(scope="module")
def vae():
    """An untrained diffusers autoencoder with a stride of 4."""
    diffusers = pytest.importorskip("diffusers")
    torch.manual_seed(0)
    return diffusers.AutoencoderKL(
        latent_channels=2,
        block_out_channels=(4, 4, 4),
        norm_num_groups=2,
        down_block_types=["DownEncoderBlock2D"] * 3,
        up_block_types=["UpDecoderBlock2D"] * 3,
    ).eval()


@torch.no_grad()
def reconstruct_gray_images(vae, images):
    """Return the gray levels that `vae` gives square `images` of one channel, computed without ifsgen."""
    side = images.shape[1]
    pixels = torch.tensor(images).permute(0, 3, 1, 2) / 127.5 - 1
    padded = F.pad(pixels, (0, -side % 4, 0, -side % 4), "replicate")
    reconstructions = vae(padded.expand(-1, 3, -1, -1)).sample[:, :, :side, :side]
    return 127.5 * (reconstructions.mean(1) + 1).clamp(0, 2)


def test_object_with_encode_and_decode_is_used_and_verified_on_load(digits, registries, tmp_path):
    model = ifsgen.fit(digits, autoencoder=PoolingAutoencoder(), train=NO_TRAINING, out=tmp_path)
    samples = model.sample(2000, seed=0)
    assert model.system.dim == 4
    assert samples.mean() == pytest.approx(digits.mean(), rel=0.03)
    assert np.array_equal(samples[:, ::4, ::4], samples[:, 3::4, 3::4])

    ifsgen.register("PoolingAutoencoder", PoolingAutoencoder(gain=2.0))
    with pytest.raises(IfsgenError, match="not the one that the run was trained with"):
        ifsgen.load(tmp_path)
    ifsgen.register("PoolingAutoencoder", PoolingAutoencoder())
    assert np.array_equal(ifsgen.load(tmp_path).sample(2000, seed=0), samples)


def test_string_is_rejected_as_autoencoder(digits):
    with pytest.raises(IfsgenError, match="object with encode and decode"):
        ifsgen.fit(digits, autoencoder="stabilityai/sd-vae-ft-mse")


def test_run_with_diffusers_directory_loads_without_it(vae, command):
    images = make_textured_images(120, side=10, channels=1)  # gray, and not a multiple of the autoencoder's stride
    vae.save_pretrained("vae")
    np.save("images.npy", images)
    overrides = ("data=images", "data.path=images.npy", "autoencoder.pretrained=vae", "train.steps=2")
    status, _, _ = command("train", *overrides, "out=run")
    assert status == 0
    _, _, errors = command("train", *overrides, "autoencoder.latent=8", "out=conflicting")
    assert "used as it is" in errors

    shutil.rmtree("vae")
    model = ifsgen.load("run")
    reconstructions = model.decode(model.encode(images[:5]))
    np.testing.assert_allclose(reconstructions[..., 0], reconstruct_gray_images(vae, images[:5]), atol=1.01)


@pytest.mark.parametrize(("class_name", "settings"), DETERMINISTIC_MODEL_SETTINGS.items())
def test_run_with_deterministic_diffusers_model_is_reopened(class_name, settings, digits, tmp_path):
    model_class = getattr(pytest.importorskip("diffusers"), class_name)
    widths = (8, 8, 8)
    network = model_class(
        latent_channels=2, encoder_block_out_channels=widths, decoder_block_out_channels=widths, **settings
    ).eval()
    network.save_pretrained(tmp_path / "vae")
    autoencoder = {"pretrained": str(tmp_path / "vae")}
    model = ifsgen.fit(digits, autoencoder=autoencoder, train=NO_TRAINING, out=tmp_path / "run")

    reopened = ifsgen.load(tmp_path / "run")
    assert np.array_equal(reopened.sample(5, seed=0), model.sample(5, seed=0))
    reconstructions = reopened.decode(reopened.encode(digits[:5]))
    np.testing.assert_allclose(reconstructions[..., 0], reconstruct_gray_images(network, digits[:5]), atol=1.01)


def test_stored_class_name_outside_allowlist_is_rejected(vae, digits, tmp_path):
    vae.save_pretrained(tmp_path / "vae")
    ifsgen.fit(digits, autoencoder={"pretrained": str(tmp_path / "vae")}, train=NO_TRAINING, out=tmp_path / "run")
    run_directory = RunDirectory(tmp_path / "run")
    tensors, _ = run_directory.read_tensors(SPACE_FILE)
    tensors["settings"] = torch.tensor(list(b'{"_class_name": "DiffusionPipeline"}'), dtype=torch.uint8)
    run_directory.write_tensors(SPACE_FILE, tensors)
    with pytest.raises(IfsgenError, match="DiffusionPipeline"):
        ifsgen.load(run_directory.path)


def test_directory_without_model_is_rejected(vae, digits, tmp_path):
    with pytest.raises(IfsgenError, match="cannot load"):
        ifsgen.fit(digits, autoencoder={"pretrained": str(tmp_path)})


def test_diffusers_object_is_used_directly(vae, digits, registries):
    model = ifsgen.fit(digits, autoencoder=vae, train=NO_TRAINING)
    assert model.sample(3).shape == (3, 8, 8, 1)
    reconstructions = model.decode(model.encode(digits[:5]))
    np.testing.assert_allclose(reconstructions[..., 0], reconstruct_gray_images(vae, digits[:5]), atol=1.01)
