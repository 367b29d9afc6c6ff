"""Architectures that are registered from outside the package work exactly as the built-in ones do."""

from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch import nn

import ifsgen
from ifsgen import IfsgenError, systems
from ifsgen.architectures import ARCHITECTURES, Budget, Recipe
from tests.helpers.models import MODEL_NAMES
from tests.helpers.runs import have_equal_weights

pytestmark = pytest.mark.usefixtures("registries")


@pytest.fixture(scope="module")
def labeled_points():
    """Return two well-separated classes in 5 dimensions."""
    rng = np.random.default_rng(0)
    labels = rng.integers(0, 2, 300)
    return rng.normal(size=(300, 5)) + 4 * labels[:, None], labels


def assert_same_training(first_model, second_model, labeled_points):
    points, labels = labeled_points
    first = ifsgen.fit(points, first_model, labels=labels, train={"steps": 2})
    second = ifsgen.fit(points, second_model, labels=labels, train={"steps": 2})
    assert first.config.train == second.config.train
    assert first.config.loss == second.config.loss
    assert have_equal_weights(first, second)


@pytest.mark.parametrize("name", MODEL_NAMES)
def test_built_in_model_under_another_name_trains_to_same_weights(name, labeled_points):
    ifsgen.register("renamed", ARCHITECTURES[name])
    assert_same_training(name, "renamed", labeled_points)


@pytest.mark.parametrize("name", ["moe", "resnet_stream"])
def test_built_in_layers_under_other_names_train_to_same_weights(name, labeled_points):
    ifsgen.register("renamed_noise", ARCHITECTURES["mixing"])
    ifsgen.register("renamed", ARCHITECTURES[name])
    assert_same_training({"layers": ["mixing", name]}, {"layers": ["renamed_noise", "renamed"]}, labeled_points)


def test_architecture_class_owns_options_layers_and_recipe(moons, tmp_path):
    @dataclass(kw_only=True)
    class NoisyResNet(ifsgen.Architecture):
        hidden: int

        @classmethod
        def get_default_layers(cls, name):
            return ["mixing", name]

        @classmethod
        def get_default_options(cls, context):
            return {"hidden": 5 * context.statistics.dim}

        @classmethod
        def get_recipe(cls, context, block):
            return Recipe(budget=Budget(batch_size=64, step_count=3, learning_rate=0.02), optimizer="muon")

        def build(self, dim):
            return systems.ResNet(dim, self.hidden)

    ifsgen.register("noisy_resnet", NoisyResNet)
    ifsgen.fit(moons, "noisy_resnet", out=tmp_path)
    model = ifsgen.load(tmp_path)
    assert model.config.model["layers"][1] == {"name": "noisy_resnet", "hidden": 10}
    assert (model.config.train.batch, model.config.train.steps, model.config.train.optimiser) == (64, 3, "muon")
    assert model.certificate.certified
    with pytest.raises(IfsgenError, match=r"model\.hidden cannot be 'wide'"):
        ifsgen.fit(moons, {"name": "noisy_resnet", "hidden": "wide"})


def test_build_function_takes_any_plain_data_as_options(moons, tmp_path):
    def build_resnet(dim, hidden, depth):
        assert (hidden, depth) == ([8, 4], "deep")
        return systems.ResNet(dim, sum(hidden), skip=0.5)

    ifsgen.register("listed", build_resnet, {"hidden": [8, 4], "depth": "shallow"})
    ifsgen.fit(moons, {"name": "listed", "depth": "deep"}, out=tmp_path, train={"steps": 0})
    assert ifsgen.load(tmp_path).system.up.out_features == 12


def test_build_function_inherits_recipe_of_returned_block(moons):
    ifsgen.register("deep", lambda dim: systems.DeepResNet(dim, 1, 8, 8, 4))
    train = ifsgen.fit(moons, {"layers": ["mixing", "deep"]}, train={"steps": 1}).config.train
    assert (train.start.name, train.optimiser) == ("distilled", "muon")


@pytest.mark.parametrize("layers", [["penalized"], ["mixing", "penalized"]])
def test_overridden_penalty_is_minimized(layers, moons):
    class PenalizedResNet(systems.ResNet):
        def __init__(self, dim):
            super().__init__(dim, 4, skip=0.5)
            self.extra_parameter = nn.Parameter(torch.zeros(()))

        def penalty(self, target):
            return (self.extra_parameter - target).square()

    ifsgen.register("penalized", PenalizedResNet)
    model = ifsgen.fit(moons, {"layers": layers}, train={"steps": 100, "rate": 0.05, "batch": 8})
    assert model.system.layers[-1].extra_parameter.item() == pytest.approx(0.9, abs=0.05)
