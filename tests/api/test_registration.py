"""Objectives, initializers, schedules and spaces are chosen by name, own their options, and can be added by users."""

import numpy as np
import pytest
import torch
from torch import nn

import ifsgen
from ifsgen import IfsgenError
from tests.helpers.runs import fit_until_crash, have_equal_weights

pytestmark = pytest.mark.usefixtures("registries")


def test_built_in_components_take_their_options(moons):
    initializer = {"name": "best", "of": ["random", "moments"], "steps": 4}
    model = ifsgen.fit(
        moons,
        {"name": "moe", "experts": 3},
        loss={"name": "experts", "iterations": 2},
        train={"steps": 3, "start": initializer, "schedule": "trapezoid"},
    )
    assert model.config.loss["iterations"] == 2
    assert model.config.train.start == initializer
    assert model.config.train.schedule.name == "trapezoid"


def test_best_initializer_discards_a_first_trial_that_diverges(moons):
    class NanWeights(ifsgen.Start):
        def apply(self, seconds):
            for weight in self.task.block.parameters():
                weight.data.fill_(torch.nan)

    ifsgen.register("diverging", NanWeights)
    initializer = {"name": "best", "of": ["diverging", "moments"], "steps": 4}
    model = ifsgen.fit(moons, {"name": "moe", "experts": 3}, train={"steps": 3, "start": initializer})
    assert np.isfinite(model.sample(100, seed=0)).all()


def test_initializer_rejects_incompatible_model(moons):
    with pytest.raises(IfsgenError, match="needs a model that ends in moe"):
        ifsgen.fit(moons, "resnet", train={"start": "moments"})


def test_registered_objective_with_parameters_trains_and_resumes(moons, tmp_path):
    class DistanceToPoint(ifsgen.Objective):
        def __init__(self, task, *, coordinate: float = 0.0):
            super().__init__(task)
            self.coordinate = coordinate
            self.extra_parameter = nn.Parameter(torch.randn(()))

        def loss(self, step, progress, generator):
            return (self.task.step(generator).state - self.coordinate).square().mean() + self.extra_parameter**2

    ifsgen.register("distance", DistanceToPoint)
    settings = {
        "model": {"name": "affine", "experts": 4},
        "loss": {"name": "distance", "coordinate": 1},
        "train": {"steps": 60, "rate": 0.1, "checkpoint_seconds": 0, "start": "random"},
    }
    fit_until_crash(moons, tmp_path, "ifs", 57, **settings)
    resumed = ifsgen.resume(tmp_path)
    assert have_equal_weights(resumed, ifsgen.fit(moons, **settings))
    assert resumed.encode(resumed.sample(500, seed=0)).mean(0) == pytest.approx([1, 1], abs=0.2)
    with pytest.raises(IfsgenError, match=r"loss\.coordinate cannot be 'here'"):
        ifsgen.fit(moons, loss={"name": "distance", "coordinate": "here"})


def test_registered_initializer_and_schedule_are_used(moons):
    class ConstantOffsets(ifsgen.Start):
        def __init__(self, task, *, value: float = 0.0):
            super().__init__(task)
            self.value = value

        def apply(self, seconds):
            self.task.block.experts.offset.data.fill_(self.value)

    class ZeroSchedule(ifsgen.Schedule):
        def __call__(self, step, progress):
            return 0.0

    ifsgen.register("constant", ConstantOffsets)
    ifsgen.register("zero", ZeroSchedule)
    train = {"steps": 3, "start": {"name": "constant", "value": 0.25}, "schedule": "zero"}
    assert (ifsgen.fit(moons, "moe", train=train).system.experts.offset == 0.25).all()


def test_registered_space_is_saved_and_reported(tmp_path):
    class LogarithmicSpace(ifsgen.Space):
        def learn(self, values, rows, session):
            self.lower_bound = values[rows].min(0) - 0.1

        def to_codes(self, values):
            return np.log(values - self.lower_bound)

        def from_codes(self, codes):
            return codes.exp().numpy() + self.lower_bound

        def state(self):
            return {"lower_bound": torch.from_numpy(self.lower_bound)}

        def restore(self, state):
            self.lower_bound = state["lower_bound"].numpy()

    ifsgen.register("logarithmic", LogarithmicSpace)
    points = 5 + np.random.default_rng(0).lognormal(size=(1000, 2))
    model = ifsgen.fit(points, space="logarithmic", out=tmp_path, train={"steps": 0})
    samples = ifsgen.load(tmp_path).sample(5000, seed=0)
    assert samples.min() > 4.9
    assert np.array_equal(samples, model.sample(5000, seed=0))

    figures = ifsgen.write_report(model, tmp_path).to_json()
    assert "LogarithmicSpace" in figures["space"]
    assert figures["unit"] is None
