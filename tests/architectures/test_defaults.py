"""The settings that the architectures choose by default."""

import json
from dataclasses import fields

import pytest
import torch
import yaml

from ifsgen import IfsgenError
from ifsgen.architectures import (
    ARCHITECTURES,
    build_block,
    compute_data_statistics,
    resolve_model_config,
    resolve_training_config,
)
from ifsgen.architectures.building import STRUCTURE_TYPES
from ifsgen.cli.schemas import LossOptions, ModelOptions
from ifsgen.config import Config, parse_config, to_plain_data
from ifsgen.systems import Shape
from ifsgen.training import OBJECTIVES
from tests.conftest import ROOT
from tests.helpers.models import MODEL_NAMES

# What commit 504a8fe resolved. Change a row only together with the default, and with a measurement that supports it.
FROZEN_CASES = [json.loads(line) for line in (ROOT / "tests/fixtures/resolved-defaults.jsonl").read_text().splitlines()]


def resolve_config(statistics, settings):
    config = resolve_model_config(parse_config(Config, settings), statistics)
    return resolve_training_config(config, build_block(config.model, statistics.dim).get_core(), statistics)


def format_case(case):
    return f"dim={case['statistics']['dim']},rows={case['statistics']['points']},{case['settings']}"


@pytest.mark.parametrize("case", FROZEN_CASES, ids=format_case)
def test_resolved_defaults_equal_frozen_table(case):
    expected = case["resolved"]
    resolved = to_plain_data(resolve_config(Shape(**case["statistics"]), case["settings"]))
    assert resolved["model"] == expected["model"]
    assert resolved["loss"] == expected["loss"]
    assert {key: resolved["train"][key] for key in expected["train"]} == expected["train"]
    assert resolved["contraction"]["every"] == expected["every"]


@pytest.mark.parametrize("name", MODEL_NAMES)
@pytest.mark.parametrize("dim", [2, 8])
def test_resolved_config_names_every_component_and_is_a_fixed_point(name, dim):
    config = resolve_config(Shape(dim, points=4000), {"model": name})
    assert {"auto", "debiased"}.isdisjoint({config.loss.name, config.train.start.name, config.train.schedule.name})
    stored_settings = yaml.safe_load(yaml.safe_dump(to_plain_data(config)))
    assert resolve_config(Shape(dim, points=900), stored_settings) == config


@pytest.mark.parametrize(("schema", "registry"), [(ModelOptions, ARCHITECTURES), (LossOptions, OBJECTIVES)])
def test_each_command_line_option_belongs_to_a_built_in_component(schema, registry):
    known_options = {option for name in registry.built_in for option in registry.get_option_defaults(name)}
    assert {field.name for field in fields(schema)} <= {"name", "options", *STRUCTURE_TYPES, *known_options}


def test_sinkhorn_batch_has_several_points_per_expert():
    config = resolve_config(Shape(32, points=54_000), {"loss": "sinkhorn"})
    assert config.train.batch >= 8 * config.model["layers"][1]["experts"]


def test_transformer_sets_state_size_once_for_all_layers():
    layer_lists = ["transformer"], ["transformer"] * 2, ["transformer", "resnet"], ["mixing", "transformer"]
    configs = [resolve_config(Shape(2, points=4000), {"model": {"layers": layers}}) for layers in layer_lists]
    assert [build_block(config.model, 2).dim for config in configs] == [40] * 4


@pytest.mark.parametrize("name", ["resnet", "resnet_softplus", "transformer"])
def test_depth_sets_layer_count_of_deep_network(name):
    config = resolve_config(Shape(2), {"model": {"name": name, "depth": 3}})
    assert len(build_block(config.model, 2).layers[-1].layers) == 3
    with pytest.raises(IfsgenError, match=f"model.depth does nothing for the bare {name}"):
        resolve_config(Shape(2), {"model": {"name": name, "bare": True, "depth": 2}})


@pytest.mark.parametrize("name", ["resnet", "resnet_softplus", "transformer"])
@pytest.mark.parametrize("options", [{"bare": True}, {"skip": 1.0}, {"deterministic": True}])
def test_option_of_bare_block_selects_uncertified_bare_block(name, options):
    block = build_block(resolve_config(Shape(2), {"model": {"name": name} | options}).model, 2)
    assert block.get_autoregressive_coefficient() is None
    assert not block.certificate().certified


def test_labels_are_counted_only_if_they_depend_on_the_latents():
    latents = torch.randn(2000, 2)
    assert compute_data_statistics(latents, (latents[:, 0] > 0).long()).label_count == 2
    assert compute_data_statistics(latents, torch.randint(2, (2000,))).label_count == 0
