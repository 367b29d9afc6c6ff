"""ifsgen's own autoencoder: sharpening, augmentation of small datasets, and reuse on other images."""

import shutil

import numpy as np
import pytest
import torch
from sklearn.datasets import load_sample_image

import ifsgen
from ifsgen import IfsgenError
from ifsgen.latent.autoencoder import space as autoencoder_space
from ifsgen.latent.autoencoder.hub import HubError, translate_hub_errors
from ifsgen.latent.autoencoder.perceptual_refinement import load_feature_network
from ifsgen.runtime.storage import CHECKPOINT_FILE, RunDirectory
from tests.helpers.images import EdgeFeatures, make_textured_images
from tests.helpers.runs import fit_until_crash, have_equal_weights

NO_TRAINING = {"steps": 0}
CHECKPOINT_EVERY_STEP = NO_TRAINING | {"checkpoint_seconds": 0}
SMALL_AUTOENCODER = {"latent": 4, "width": 8, "batch": 32, "steps": 120}


class NoteRecorder(ifsgen.Callback):
    def __init__(self):
        self.notes = []

    def on_note(self, text):
        self.notes.append(text)


@pytest.fixture
def edge_features(monkeypatch):
    monkeypatch.setattr(autoencoder_space, "load_feature_network", lambda device: EdgeFeatures())


def measure_pixel_noise(images):
    """Return the standard deviation of the differences between horizontally adjacent pixels."""
    return np.diff(images.astype(float), axis=2).std()


def test_sharpening_restores_pixel_noise_and_keeps_latents_and_brightness(edge_features, tmp_path):
    images = make_textured_images(400)
    base_model = ifsgen.fit(images, autoencoder=SMALL_AUTOENCODER | {"sharpen": 0}, train=NO_TRAINING)
    sharp_model = ifsgen.fit(images, autoencoder=SMALL_AUTOENCODER | {"sharpen": 100}, train=NO_TRAINING, out=tmp_path)
    assert np.array_equal(base_model.data.latents, sharp_model.data.latents)

    base_samples = base_model.sample(200, seed=0)
    sharp_samples = sharp_model.sample(200, seed=0)
    assert measure_pixel_noise(base_samples) < 0.3 * measure_pixel_noise(images)
    assert measure_pixel_noise(sharp_samples) == pytest.approx(measure_pixel_noise(images), rel=0.35)
    assert np.corrcoef(base_samples.mean((1, 2, 3)), sharp_samples.mean((1, 2, 3)))[0, 1] > 0.98
    assert np.array_equal(sharp_samples, ifsgen.load(tmp_path).sample(200, seed=0))
    assert sharp_model.data.space.is_sharpened


@pytest.mark.parametrize(("side", "channels"), [(20, 1), (70, 4)])
def test_sharpening_resumes_exactly(side, channels, edge_features, tmp_path):
    images = make_textured_images(80, side, channels)
    settings = {
        "autoencoder": SMALL_AUTOENCODER | {"steps": 3, "sharpen": 5, "batch": 8, "depth": 1},
        "train": CHECKPOINT_EVERY_STEP,
    }
    fit_until_crash(images, tmp_path, "sharpening", 3, **settings)
    resumed = ifsgen.resume(tmp_path, images)
    uninterrupted = ifsgen.fit(images, **settings)
    assert have_equal_weights(resumed, uninterrupted)
    assert np.array_equal(resumed.sample(4, seed=0), uninterrupted.sample(4, seed=0))


def test_failed_download_skips_sharpening_unless_it_has_begun(edge_features, monkeypatch, tmp_path):
    def raise_connection_error(device):
        raise OSError

    images = make_textured_images(80)
    settings = {"autoencoder": SMALL_AUTOENCODER | {"steps": 3, "sharpen": 5}, "train": CHECKPOINT_EVERY_STEP}
    fit_until_crash(images, tmp_path / "interrupted", "sharpening", 3, **settings)
    monkeypatch.setattr(autoencoder_space, "load_feature_network", raise_connection_error)

    recorder = NoteRecorder()
    model = ifsgen.fit(images, out=tmp_path / "new", callbacks=[recorder], **settings)
    assert "not sharpened" in recorder.notes[0]
    samples = ifsgen.load(tmp_path / "new").sample(2, seed=0)
    assert samples.shape == (2, 16, 16, 3)
    assert np.array_equal(samples, model.sample(2, seed=0))

    with pytest.raises(IfsgenError, match="resume again"):
        ifsgen.resume(tmp_path / "interrupted", images)
    _, info = RunDirectory(tmp_path / "interrupted").read_tensors(CHECKPOINT_FILE)
    assert info["stage"] == "sharpening"


def test_tiny_and_binary_images_are_not_sharpened_by_default(digits):
    binary_images = np.where(make_textured_images(80) > 120, 255, 0).astype(np.uint8)
    for images in digits, binary_images:
        assert ifsgen.fit(images, autoencoder={"steps": 2}, train=NO_TRAINING).config.autoencoder.sharpen == 0


def test_pretrained_feature_network_trains_refiner():
    try:
        with translate_hub_errors("the feature network", "check the network connection"):
            load_feature_network(torch.device("cpu"))
    except HubError:
        pytest.skip("Hugging Face cannot be reached")
    autoencoder = SMALL_AUTOENCODER | {"steps": 4, "batch": 8}
    model = ifsgen.fit(make_textured_images(80), autoencoder=autoencoder, train=NO_TRAINING)
    output_layer = model.data.space.network.refiner.layers[-2]  # It is initialized to zero.
    assert output_layer.weight.abs().max() > 0


def test_augmentation_reduces_held_out_error_on_small_dataset(monkeypatch):
    photo = load_sample_image("china.jpg")[::4, ::4]
    corners = np.random.default_rng(0).integers([90, 140], size=(70, 2))
    images = np.array([photo[top : top + 16, left : left + 16] for top, left in corners])

    def measure_held_out_error():
        autoencoder = {"latent": 12, "width": 8, "batch": 16, "steps": 400, "sharpen": 0}
        model = ifsgen.fit(images, autoencoder=autoencoder, train=NO_TRAINING)
        return np.mean((model.decode(model.data.held_out) - model.data.examples.astype(float)) ** 2)

    augmented_error = measure_held_out_error()
    monkeypatch.setattr(autoencoder_space, "MAX_UNAUGMENTED_EPOCHS", 10**9)
    assert augmented_error < 0.85 * measure_held_out_error()


def test_autoencoder_is_reused_on_other_images_with_new_split(digits, tmp_path):
    first_model = ifsgen.fit(digits[:200], autoencoder={"steps": 20}, train=NO_TRAINING, out=tmp_path / "first")
    reuse_settings = {"autoencoder": {"from_run": tmp_path / "first"}, "train": NO_TRAINING}
    recorder = NoteRecorder()
    ifsgen.fit(digits[100:], held_out=0.2, out=tmp_path / "second", callbacks=[recorder], **reuse_settings)
    assert "other data" in recorder.notes[0]
    with pytest.raises(IfsgenError, match=r"shaped \(8, 8, 1\)"):
        ifsgen.fit(make_textured_images(80), **reuse_settings)

    shutil.rmtree(tmp_path / "first")
    second_model = ifsgen.load(tmp_path / "second", data=digits[100:])
    assert len(second_model.data.latents) == 240
    assert len(second_model.data.held_out) == 60
    np.testing.assert_allclose(second_model.data.latents.mean(0), 0, atol=1e-4)

    first_reconstructions = first_model.decode(first_model.encode(digits[:9])).astype(int)
    second_reconstructions = second_model.decode(second_model.encode(digits[:9])).astype(int)
    assert np.abs(first_reconstructions - second_reconstructions).max() <= 1
