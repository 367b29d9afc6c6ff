"""Training on wide latents, where a factor model generates the trailing coordinates."""

import numpy as np
import pytest
import torch

import ifsgen
from ifsgen import systems
from ifsgen.training.factor_model import fit_factor_model
from tests.helpers.blocks import DIM, make_block
from tests.helpers.embeddings import make_embeddings
from tests.helpers.models import MODEL_NAMES
from tests.helpers.scores import select_training_rows


def compute_distances(first, second):
    return torch.cdist(torch.from_numpy(first), torch.from_numpy(second))


def test_factor_model_recovers_a_conditional_gaussian(generator):
    slopes = torch.randn(4, 20)
    factor = torch.randn(1, 20)
    leading = torch.randn(40_000, 4)
    trailing = 3 + leading @ slopes + torch.randn(len(leading), 1) @ factor + 0.5 * torch.randn(len(leading), 20)
    data = torch.cat([leading, trailing], 1)
    block = systems.PrincipalSubspaceBlock(systems.NoiseInjection(4, 0, 0.0), 24, rank=1, span=20)

    fit_factor_model(block, data, cluster_assignments=None)

    samples = block(data, generator).state
    assert torch.allclose(samples.mean(0), data.mean(0), atol=0.1)
    assert torch.allclose(samples.var(0), data.var(0), rtol=0.04)
    assert (samples.T.cov() - data.T.cov()).norm() < 0.08 * data.T.cov().norm()


def test_factor_model_does_not_reproduce_a_cluster_of_one_row():
    data = torch.randn(200, 100)
    data[0] *= 10
    block = systems.PrincipalSubspaceBlock(make_block("cascade"), 100, rank=8, span=96)

    fit_factor_model(block, data, cluster_assignments=torch.arange(200).clamp(max=1))

    leading, trailing = data[0].split([DIM, 100 - DIM])
    noise = torch.randn(100, block.factor_model.noise_dim)
    samples = block.factor_model(leading.expand(100, -1), torch.zeros(100, dtype=torch.long), noise)
    assert (samples - trailing).norm(dim=1).median() > 0.9 * trailing.norm()


def test_duplicated_rows_are_not_reproduced():
    data = make_embeddings(400, 80)
    with pytest.warns(UserWarning, match="are duplicates"):
        model = ifsgen.fit(np.r_[data, data[:36].repeat(20, 0)], train={"steps": 0})

    min_row_distance = torch.pdist(torch.from_numpy(data)).min()
    assert compute_distances(model.sample(1000, seed=0), data).min() > min_row_distance / 2


@pytest.mark.parametrize("name", MODEL_NAMES)
def test_every_model_preserves_the_variance_of_fewer_rows_than_dimensions(name, tmp_path):
    data = make_embeddings(240, 300)
    model = ifsgen.fit(data, name, train={"steps": 1}, out=tmp_path)
    assert model.system.get_core().dim <= 16
    assert model.certificate.constant <= 0.9

    samples = model.sample(3000, seed=0)
    train = select_training_rows(model, data)
    assert samples.var(0).sum() == pytest.approx(train.var(0).sum(), rel=0.03)

    nearest, second_nearest = compute_distances(samples, train).topk(2, largest=False).values.T
    is_near_copy = nearest < 0.7 * second_nearest
    assert is_near_copy.double().mean() <= 0.02
    assert np.array_equal(ifsgen.load(tmp_path).sample(5, seed=1), model.sample(5, seed=1))


def test_cluster_factor_models_outperform_a_gaussian_and_support_reports_and_further_training(tmp_path):
    data = make_embeddings(600, 100)
    run_directory = tmp_path / "first"
    model = ifsgen.fit(data, {"leading": 4, "experts": 4}, train={"steps": 3}, out=run_directory)

    gaussian_samples = np.random.default_rng(0).multivariate_normal(data.mean(0), np.cov(data.T), 300)
    held_out = model.data.examples
    model_distance = compute_distances(model.sample(300, 0), held_out).amin(1).mean()
    gaussian_distance = compute_distances(gaussian_samples, held_out).amin(1).mean()
    assert model_distance < 0.8 * gaussian_distance

    assert ifsgen.write_report(model, run_directory).bound.subject == "attractor"

    continued = ifsgen.fit(data, train={"from_run": run_directory, "steps": 1})
    assert torch.allclose(continued.system.factor_model.loadings, model.system.factor_model.loadings, rtol=0.05)


def test_resumed_labeled_run_equals_an_uninterrupted_run(tmp_path):
    class CrashAtThirdStep(ifsgen.Callback):
        def on_metrics(self, row):
            if row["step"] == 3:
                raise ZeroDivisionError

    data = make_embeddings(300, 70)
    settings = {"labels": data[:, 0] > np.median(data[:, 0]), "train": {"steps": 4, "checkpoint_seconds": 0}}
    with pytest.raises(ZeroDivisionError):
        ifsgen.fit(data, out=tmp_path, callbacks=[CrashAtThirdStep()], **settings)

    resumed = ifsgen.resume(tmp_path)
    uninterrupted = ifsgen.fit(data, **settings)

    assert resumed.config.model["labelled"]
    sample_options = {"seed": 0, "given": {"label": True}}
    assert np.array_equal(resumed.sample(9, **sample_options), uninterrupted.sample(9, **sample_options))


@pytest.mark.parametrize(
    ("data", "model_config", "message"),
    [
        (make_embeddings(60, 8), {"leading": 4}, "model.leading applies only"),
        (make_embeddings(60, 8), {"rank": 4}, "model.rank does nothing"),
        (make_embeddings(60, 70), {"leading": 71}, "from 1 to 70"),
        (make_embeddings(60, 70), {"name": "transformer", "context": "points"}, "needs whole latents"),
        (np.where(np.eye(60, 300), np.nan, make_embeddings(60, 300)), {}, "may have 256 columns"),
    ],
)
def test_invalid_settings_for_wide_latents_raise_an_error(data, model_config, message):
    with pytest.raises(ifsgen.IfsgenError, match=message):
        ifsgen.fit(data, model_config)
