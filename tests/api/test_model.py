"""`fit`, `load` and the methods of `Model`."""

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import ifsgen
from ifsgen import IfsgenError, systems
from ifsgen.architectures import ARCHITECTURES
from ifsgen.latent.encoded_dataset import ROW_FILES
from tests.helpers.models import MODEL_NAMES

SHORT_TRAINING = {"train": {"steps": 5}}


@pytest.fixture(scope="module")
def model(moons):
    return ifsgen.fit(moons, **SHORT_TRAINING)


@pytest.mark.parametrize("name", MODEL_NAMES)
@pytest.mark.parametrize("dataset_name", ["moons", "digits"])
def test_every_model_gives_the_same_samples_after_saving_and_loading(name, dataset_name, request, tmp_path):
    data = request.getfixturevalue(dataset_name)
    settings = {"autoencoder": {"steps": 5}} if dataset_name == "digits" else {}
    model = ifsgen.fit(data, name, train={"steps": 5, "start": "random" if name == "affine" else "auto"}, **settings)
    model.save(tmp_path / "run", store_data=True)

    samples = model.sample(33, seed=0, steps=3)
    assert samples.shape == (33, *data.shape[1:])
    assert samples.dtype == data.dtype
    assert np.array_equal(samples, ifsgen.load(tmp_path / "run").sample(33, seed=0, steps=3))
    assert model.certificate.certified


@pytest.mark.parametrize("shape", [(5, 3, 1), (17, 30, 2), (28, 28, 1), (70, 45, 3)])
@pytest.mark.parametrize("latent_dim", [2, 256])
def test_the_autoencoder_encodes_images_of_any_shape_independently(shape, latent_dim):
    images = np.random.default_rng(0).integers(256, size=(60, *shape), dtype=np.uint8)
    autoencoder = {"latent": latent_dim, "steps": 2, "width": 4, "batch": 8, "sharpen": 0}
    model = ifsgen.fit(images, autoencoder=autoencoder, train={"steps": 1})

    latents = model.encode(images)
    training_rows = model.data.split[: len(model.data.latents)]
    np.testing.assert_allclose(latents[training_rows], model.data.latents, atol=0.01)
    assert len(np.unique(latents, axis=0)) == len(images)

    reconstructions = model.decode(latents)
    assert reconstructions.shape == images.shape
    assert np.abs(reconstructions[-1].astype(int) - model.decode(latents[-1:])[0]).max() <= 1


def test_the_autoencoder_reconstructs_and_its_latents_are_whitened(digits):
    model = ifsgen.fit(digits, autoencoder={"steps": 150}, train={"steps": 0})
    mean_squared_error = np.mean((model.decode(model.data.held_out) - model.data.examples.astype(float)) ** 2)
    assert mean_squared_error < 0.4 * digits.astype(float).var(0).mean()
    np.testing.assert_allclose(np.cov(model.data.latents.T), np.eye(12), atol=0.02)


def test_held_out_rows_do_not_affect_training(digits):
    settings = {"autoencoder": {"steps": 5}, "train": {"steps": 5}}
    model = ifsgen.fit(digits, **settings)
    modified_digits = digits.copy()
    modified_digits[model.data.split[len(model.data.latents) :]] = 255
    assert np.array_equal(model.sample(20, seed=0), ifsgen.fit(modified_digits, **settings).sample(20, seed=0))


def test_decoding_restores_points_in_their_units(model, moons):
    np.testing.assert_allclose(model.decode(model.encode(torch.from_numpy(moons))), moons, atol=1e-6)
    training_rows = model.data.split[: len(model.data.latents)]
    np.testing.assert_allclose(model.decode(model.data.latents), moons[training_rows], atol=1e-6)


def test_table_columns_are_matched_by_name(moons):
    table = pd.DataFrame(moons, columns=["${oc.env:HOME}", "y"])
    model = ifsgen.fit(table, **SHORT_TRAINING)
    assert np.array_equal(model.encode(table.iloc[:, ::-1]), model.encode(moons))


def test_the_bound_rejects_training_data_and_accepts_sorted_unseen_data(model, moons):
    with pytest.raises(IfsgenError, match="was trained on"):
        model.bound(moons)
    with pytest.raises(IfsgenError, match="was trained on"):
        model.bound(np.r_[moons[:100], moons[100:1000] + 0.01])

    unseen = moons + np.random.default_rng(0).normal(scale=0.01, size=moons.shape)
    bound = model.bound(unseen[unseen[:, 0].argsort()], block=200)
    assert bound.measured < bound.best < bound.one_point


def test_the_bound_rejects_data_outside_the_fitted_subspace(moons):
    model = ifsgen.fit(np.c_[moons, np.zeros(len(moons))], **SHORT_TRAINING)
    assert model.bound(np.c_[moons[:200] + 0.01, np.zeros(200)]).certified
    with pytest.raises(IfsgenError, match="constant or dependent"):
        model.bound(np.c_[moons[:200] + 0.01, np.full(200, 100)])


def test_the_certificate_is_recomputed_when_the_weights_change(moons):
    model = ifsgen.fit(moons, "moe", **SHORT_TRAINING)
    assert model.certificate.certified
    model.system.experts.linear.data *= 100
    assert not model.certificate.certified


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"trian": {}}, r"no setting trian; did you mean train\?"),
        ({"lr": 0.1}, "no setting lr; use train.rate, the learning rate"),
        ({"train": {"learning_rate": 0.1}}, "no setting train.learning_rate; use train.rate"),
        ({"train": {"optimizer": "adam"}}, "use train.optimiser"),
        ({"n_epochs": 3}, "use train.steps"),
        ({"autoencoder": {"batch_size": 8}}, "use autoencoder.batch"),
        ({"train": {"steps": "many"}}, "train.steps cannot be 'many'"),
        ({"contraction": {"target": 1.0}}, "contraction.target is 1.0"),
        ({"model": "mo"}, "no architecture is registered as 'mo'"),
        ({"model": {"name": "resnet", "experts": 4}}, "model.experts does nothing"),
        ({"model": {"layers": [{"name": "moe", "heads": 2}]}}, "model.heads does nothing for a moe layer"),
        ({"model": {"name": "moe", "experts": 0}}, "model.experts is 0"),
        ({"model": {"name": "transformer", "width": 16384, "hidden": 65536}}, "this model needs about"),
        ({"loss": "sinkhorn", "train": {"batch": 2**22}}, "a batch of 4,194,304 needs"),
        ({"loss": {"blur": 0.1}}, "loss.blur does nothing"),
        ({"autoencoder": {"latent": 2}}, "do nothing for points"),
        ({"space": "autoencoder"}, "space=autoencoder takes images"),
        ({"device": "tpu"}, "device is 'tpu'"),
    ],
)
def test_invalid_settings_raise_a_one_line_error(settings, message, moons):
    with pytest.raises(IfsgenError, match=message) as error:
        ifsgen.fit(moons, **settings)
    assert "\n" not in str(error.value)


@pytest.mark.parametrize(
    ("data", "message"), [(np.ones((100, 2)), "every row"), (np.r_[np.arange(300.0), 1e30], "row 301 is over")]
)
def test_constant_data_and_extreme_outliers_are_rejected(data, message):
    with pytest.raises(IfsgenError, match=message):
        ifsgen.fit(data)


def test_a_registered_architecture_trains_and_must_be_registered_to_load(moons, tmp_path, registries):
    def build_tanh_moe(dim, count):
        experts = [nn.Sequential(nn.Linear(dim, 8), nn.Tanh(), nn.Linear(8, dim)) for _ in range(count)]
        return systems.MixtureOfExperts(dim, systems.ModuleExperts(experts))

    ifsgen.register("tanh_moe", build_tanh_moe, {"count": 2})
    model = ifsgen.fit(moons, {"name": "tanh_moe", "options": {"count": 3}}, out=tmp_path / "run", **SHORT_TRAINING)
    assert model.system.experts.count == 3
    assert ifsgen.load(tmp_path / "run").certificate == model.certificate

    del ARCHITECTURES.added["tanh_moe"]
    with pytest.raises(IfsgenError, match="registered as 'tanh_moe'"):
        ifsgen.load(tmp_path / "run")


def test_saving_never_overwrites(model, tmp_path):
    model.save(tmp_path / "run")
    (tmp_path / "notes.txt").write_text("mine")
    for path in (tmp_path / "run", tmp_path, tmp_path / "notes.txt"):
        with pytest.raises(IfsgenError, match="choose another"):
            model.save(path)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["notes.txt", "run"]


@pytest.mark.parametrize(
    "name",
    [
        "model.safetensors",
        "space.safetensors",
        "summary.safetensors",
        "latents.npy",
        "held_out.npy",
        "split.npy",
        "data.json",
    ],
)
@pytest.mark.parametrize("damage", ["truncation", "bit flip"])
def test_loading_names_a_damaged_file(name, damage, model, tmp_path):
    model.save(tmp_path, store_data=name in ROW_FILES)
    content = bytearray((tmp_path / name).read_bytes())
    if damage == "truncation":
        del content[-9:]
    else:
        content[-2] ^= 1
    (tmp_path / name).write_bytes(content)

    with pytest.raises(IfsgenError, match=f"{name} is damaged"):
        ifsgen.load(tmp_path)


@pytest.mark.parametrize(
    ("original", "replacement", "message"),
    [
        ("format: 3", "format: 4", "upgrade ifsgen"),
        ("seed: 0", "seed: !!python/object/apply:os.getpid []", "damaged"),
        ("seed: 0", "seed: ${oc.env:HOME}", "seed cannot be"),
        ("seed: 0", "imports: [os]", "no setting imports"),
    ],
)
def test_loading_validates_the_config_and_executes_nothing(original, replacement, message, model, tmp_path):
    model.save(tmp_path)
    config_path = tmp_path / "config.yaml"
    config_path.write_text(config_path.read_text().replace(original, replacement))
    with pytest.raises(IfsgenError, match=message):
        ifsgen.load(tmp_path)
