"""Training on labeled data, and sampling with `given={"label": ...}`."""

import copy

import numpy as np
import pandas as pd
import pytest
import torch

import ifsgen
from ifsgen import IfsgenError, systems
from ifsgen.data.labels import encode_labels
from ifsgen.latent.summary import LabelSummary
from ifsgen.sampling.labels import resolve_label_indices, restrict_to_labels
from tests.helpers.blocks import compute_exact_wasserstein, enumerate_step_distribution, make_block
from tests.helpers.models import MODEL_NAMES
from tests.helpers.runs import fit_until_crash

CLUSTER_CENTERS = {"ant": [0, 0, 0, 0], "bee": [8, 0, 0, 0], "cat": [0, 8, 0, 0]}
SHORT_TRAINING = {"steps": 2}
UNLABELED_MODEL_NAMES = ("moe", "affine", "gated_moe")  # these do not use the labels in training


def make_labeled_clusters(cluster_sizes=(300, 200, 100)):
    """Return points from unit Gaussians around `CLUSTER_CENTERS`, and their labels."""
    labels = np.repeat(list(CLUSTER_CENTERS), cluster_sizes)
    centers = np.array([CLUSTER_CENTERS[label] for label in labels])
    return centers + np.random.default_rng(0).normal(size=centers.shape), labels


def compute_cluster_fraction(points, *labels):
    """Return the fraction of `points` whose nearest cluster center has one of `labels`."""
    distances = np.linalg.norm(points[:, None] - np.array(list(CLUSTER_CENTERS.values())), axis=2)
    nearest_labels = np.array(list(CLUSTER_CENTERS))[distances.argmin(1)]
    return np.isin(nearest_labels, labels).mean()


@pytest.fixture(scope="module")
def run_directory(tmp_path_factory):
    points, labels = make_labeled_clusters()
    directory = tmp_path_factory.mktemp("labels")
    ifsgen.fit(points, labels=labels, train=SHORT_TRAINING, out=directory)
    return directory


@pytest.mark.parametrize("model_name", MODEL_NAMES)
def test_every_model_samples_the_requested_label(model_name):
    points, labels = make_labeled_clusters()
    model = ifsgen.fit(points, model_name, labels=labels, train=SHORT_TRAINING)
    assert model.config.model.get("labelled", False) == (model_name not in UNLABELED_MODEL_NAMES)
    assert model.certificate.certified
    assert model.labels == list(CLUSTER_CENTERS)

    samples = model.sample(200, seed=0, given={"label": "bee"})
    assert len(samples) == 200
    assert compute_cluster_fraction(samples, "bee") > 0.95


def test_conditional_samples_keep_the_variance_and_the_relative_frequencies_of_the_labels(run_directory):
    model = ifsgen.load(run_directory)
    assert model.sample(4000, seed=0, given={"label": "cat"}).var(0).mean() == pytest.approx(1, abs=0.2)

    samples = model.sample(4000, seed=0, given={"label": ["ant", "cat"]})
    assert compute_cluster_fraction(samples, "ant", "cat") > 0.99
    assert compute_cluster_fraction(samples, "ant") == pytest.approx(0.75, abs=0.05)


def test_overlapping_labels_keep_their_own_distributions():
    labels = np.arange(4000) % 2
    points = np.random.default_rng(0).normal(size=(4000, 4))
    points[:, 0] += 1.5 * labels
    model = ifsgen.fit(points, labels=labels, loss="batches", train={"steps": 40, "rate": 0.02, "batch": 256})

    first_coordinates = model.sample(4000, seed=0, given={"label": 1})[:, 0]
    assert first_coordinates.mean() == pytest.approx(1.5, abs=0.15)
    assert first_coordinates.std() == pytest.approx(1, abs=0.15)


def test_the_contraction_constant_bounds_the_step_of_each_label():
    block = systems.Cascade(list(make_block("cascade").layers), is_labeled=True)
    block.component_labels.copy_(torch.tensor([0, 0, 1]))
    mixture = block.layers[-1]
    # Label 1 has one rare, expanding expert, which a mean over all experts would hide.
    mixture.set_probabilities(torch.tensor([0.5, 0.499, 0.001]))
    mixture.experts.linear.data[2] *= 10
    labeled_constant = block.certificate().constant or block.constant(2)
    unlabeled_constant = systems.Cascade(list(block.layers)).constant(2)

    ratios = []
    for label_index in 0, 1:
        restricted = copy.deepcopy(restrict_to_labels(block, np.array([label_index]))).double().requires_grad_(False)
        for x, y in 0.3 * torch.randn(10, 2, 4).double():
            x_distribution = enumerate_step_distribution(restricted, x)
            y_distribution = enumerate_step_distribution(restricted, y)
            ratios.append(compute_exact_wasserstein(x_distribution, y_distribution, 2) / (x - y).norm())

    assert max(ratios) > unlabeled_constant
    assert max(ratios) <= labeled_constant


@pytest.mark.parametrize("reason", ["rare label", "random labels", "disabled"])
def test_unsuitable_or_disabled_labels_do_not_change_training(reason):
    points, labels = make_labeled_clusters((300, 200, 14) if reason == "rare label" else (300, 200, 100))
    if reason == "random labels":
        labels = np.random.default_rng(1).permutation(labels)
    model_settings = {"labelled": False} if reason == "disabled" else None

    model = ifsgen.fit(points, model_settings, labels=labels, train=SHORT_TRAINING)
    unlabeled_model = ifsgen.fit(points, train=SHORT_TRAINING)
    assert np.array_equal(model.sample(20, seed=0), unlabeled_model.sample(20, seed=0))

    cat_fraction = compute_cluster_fraction(model.sample(300, seed=0, given={"label": "cat"}), "cat")
    if reason == "random labels":
        assert cat_fraction < 0.4
    else:
        assert cat_fraction > 0.95


def test_continued_training_keeps_the_labels_and_rejects_others(run_directory):
    points, labels = make_labeled_clusters()
    model = ifsgen.fit(points, labels=labels, train=SHORT_TRAINING | {"from_run": run_directory})
    assert compute_cluster_fraction(model.sample(200, seed=0, given={"label": "cat"}), "cat") > 0.95

    with pytest.raises(IfsgenError, match="pass labels="):
        ifsgen.fit(points, train={"from_run": run_directory})
    with pytest.raises(IfsgenError, match="trained with other labels"):
        ifsgen.fit(points, labels=labels[::-1], train={"from_run": run_directory})


def test_continued_training_takes_stored_labels(tmp_path):
    points, labels = make_labeled_clusters()
    ifsgen.fit(points, labels=labels, train=SHORT_TRAINING, out=tmp_path, store_data=True)
    model = ifsgen.fit(None, train=SHORT_TRAINING | {"from_run": tmp_path})
    assert compute_cluster_fraction(model.sample(200, seed=0, given={"label": "cat"}), "cat") > 0.95
    assert not model.config.data.store


def test_a_resumed_run_restores_its_labels(digits, tmp_path):
    labels = np.arange(len(digits)) % 2
    fit_until_crash(digits, tmp_path, "autoencoder", 0, labels=labels, autoencoder=SHORT_TRAINING, train=SHORT_TRAINING)
    model = ifsgen.resume(tmp_path, digits)
    assert model.labels == [0, 1]
    assert model.sample(3, given={"label": 1}).shape == (3, 8, 8, 1)


def test_a_label_condition_combines_with_a_column_condition():
    points, labels = make_labeled_clusters()
    table = pd.DataFrame({"x": points[:, 0], "y": points[:, 1], "side": np.where(points[:, 2] > 0, "left", "right")})
    model = ifsgen.fit(table, labels=labels, train=SHORT_TRAINING)

    samples = model.sample(100, 0, given={"label": "bee", "side": "left"})
    assert set(samples["side"]) == {"left"}
    assert samples["x"].median() > 6

    with pytest.raises(IfsgenError, match="has a column called label"):
        ifsgen.fit(table.rename(columns={"side": "label"}), labels=labels)


def test_the_sample_command_accepts_a_known_label(run_directory, command):
    status, _, _ = command("sample", f"run={run_directory}", "given={label:bee}", "n=50", "out=bee.npy")
    assert status == 0
    assert compute_cluster_fraction(np.load("bee.npy"), "bee") > 0.95


def test_the_sample_command_rejects_an_unknown_label_and_lists_the_known_ones(run_directory, command):
    status, _, stderr = command("sample", f"run={run_directory}", "given={label:dog}", "out=dog.npy")
    assert status != 0
    assert "label='dog' was never seen" in stderr
    assert "'ant', 'bee', 'cat'" in stderr


@pytest.mark.parametrize(
    ("names", "value", "expected_index"),
    [
        ([3, 7], 7, 1),
        ([3, 7], "7", 1),
        ([3, 7], np.float32(3), 0),
        (["007", "010"], 10, 1),
        (["A", "B"], "b", 1),
        (["a", "b"], 1, 1),
        ([False, True], True, 1),
    ],
)
def test_equivalent_spellings_resolve_to_the_same_label(names, value, expected_index):
    labels = LabelSummary.from_labels(encode_labels(names * 5, 10), np.arange(10))
    assert resolve_label_indices([value], labels).tolist() == [expected_index]


@pytest.mark.parametrize(("names", "value"), [([3, 7], 0), ([-2, -1], 1)])
def test_a_number_is_not_taken_as_an_index_into_numeric_labels(names, value):
    labels = LabelSummary.from_labels(encode_labels(names * 5, 10), np.arange(10))
    with pytest.raises(IfsgenError, match="never seen"):
        resolve_label_indices([value], labels)


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ([0, 1], "one label for each row"),
        (np.eye(3), "argmax"),
        ([0.5, 1, 2], "not a valid label"),
        ([0, None, 1], "row 1"),
    ],
)
def test_invalid_labels_are_rejected(labels, message):
    with pytest.raises(IfsgenError, match=message):
        ifsgen.fit(np.eye(3), labels=labels)
