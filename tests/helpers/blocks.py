"""A small instance of every architecture, and exact transport between the distributions of their steps."""

import itertools

import ot
import torch
from torch import nn

from ifsgen import systems
from ifsgen.architectures import ARCHITECTURES, build_block, resolve_model_config
from ifsgen.config import Config, parse_config
from ifsgen.systems.norms import project_onto_ball
from ifsgen.systems.shape import Shape

DIM = 4
# Each block gets those of these options that it has. They keep its branches few enough to enumerate.
SMALL_OPTIONS = {"experts": 3, "hidden": 5, "codes": 6, "tokens": 2, "width": 4, "heads": 2, "depth": 2}
LAYER_NAMES = [name for name, architecture in ARCHITECTURES.built_in.items() if architecture.is_layer]
MODEL_CONFIGS = {name: {"name": name, "bare": True} for name in LAYER_NAMES} | {
    "resnet_no_bias": {"name": "resnet", "bias": False},
    "resnet_damped": {"name": "resnet", "skip": 0.5},
    "softplus_damped": {"name": "resnet_softplus", "skip": 0.5},
    "gated_affine": {"name": "gated_moe", "hidden": 0, "bare": True},
    "transformer_points": {"name": "transformer", "context": "points", "positions": False},
    "transformer_no_mlp": {"name": "transformer", "hidden": 0, "radius": 2.0, "skip": 0.3},
    "transformer_ball": {"name": "transformer", "radius": 2.0, "skip": 0.3},
    "deterministic": {"name": "gated_moe", "deterministic": True},
    "cascade": {},
    "gated_cascade": {"layers": ["gated_moe", "gated_moe"]},
    "mixed_cascade": {"layers": ["mixing", "resnet_softplus", "transformer", "moe"]},
}
BLOCK_NAMES = [*MODEL_CONFIGS, "modules"]

# The number of noise samples that represent a continuous selector.
NOISE_SAMPLE_COUNT = 16


def make_block(name):
    """Build the block `name` of `BLOCK_NAMES`, with its weights randomly perturbed from their initial values."""
    block = _build_module_mixture() if name == "modules" else _build_small_block(MODEL_CONFIGS[name])
    with torch.no_grad():
        for parameter in block.parameters():
            parameter += 0.3 * torch.randn_like(parameter)
        for module in block.modules():
            if isinstance(module, systems.MlpExperts):
                module.frame += 0.2 * torch.randn_like(module.frame)
                module.center.normal_()
    return block


def enumerate_step_distribution(block, x):
    """Return the atoms and the weights of the distribution of one step from the single state `x`.

    Both are differentiable in `x`. A continuous selector is replaced by a fixed sample of its noise.
    """
    if isinstance(block, systems.Cascade):
        return _enumerate_cascade_distribution(block, x)

    if isinstance(block, systems.MixtureOfExperts):
        inputs = project_onto_ball(x, block.radius).expand(block.experts.count, 1, -1)
        return block.experts.apply_each(inputs)[:, 0], block.compute_probabilities(x[None])[0]

    if isinstance(block, systems.Transformer):
        # A uniform sample at the midpoint of a branch's CDF interval selects that branch.
        attention = block.compute_attention(x[None]).log_weights.exp()[0].flatten(0, 1)
        midpoints = (attention.cumsum(1) - attention / 2).detach()
        noise = torch.tensor(list(itertools.product(*midpoints.tolist())), dtype=torch.float64)
        step = block.step(x.expand(len(noise), -1), noise.view(-1, block.head_count, block.token_count))
        return step.state, step.log_prob.exp()

    if isinstance(block, systems.NoiseInjection):
        noise = torch.arange(len(block.codebook))
    else:
        noise = block.noise(NOISE_SAMPLE_COUNT, torch.Generator().manual_seed(0))
    atom_count = 1 if noise is None else len(noise)
    return block.step(x.expand(atom_count, -1), noise).state, x.new_full((atom_count,), 1 / atom_count)


def compute_exact_wasserstein(first, second, order):
    """Compute the differentiable `W_order` between two `(atoms, weights)` pairs, whose weights it normalizes."""
    first_atoms, first_weights = first
    second_atoms, second_weights = second
    costs = ((first_atoms[:, None] - second_atoms).square().sum(2) + 1e-300) ** (order / 2)
    return ot.emd2(first_weights / first_weights.sum(), second_weights / second_weights.sum(), costs) ** (1 / order)


def _build_module_mixture():
    experts = [nn.Sequential(nn.Linear(DIM, 5), nn.GELU(), nn.Linear(5, DIM)) for _ in range(3)]
    gate = systems.ModuleGate(nn.Sequential(nn.Linear(DIM, 5), nn.Tanh(), nn.Linear(5, 3)))
    return systems.MixtureOfExperts(DIM, systems.ModuleExperts(experts), gate, radius=2.0)


def _build_small_block(model_config):
    layer_names = [model_config["name"]] if "name" in model_config else model_config.get("layers", ["mixing", "moe"])
    option_names = {option for name in layer_names for option in ARCHITECTURES.get_option_defaults(name)}
    small_options = {name: value for name, value in SMALL_OPTIONS.items() if name in option_names}
    config = parse_config(Config, {"model": small_options | model_config})
    return build_block(resolve_model_config(config, Shape(DIM, radius=2.0)).model, DIM)


def _enumerate_cascade_distribution(cascade, x):
    atoms = x[None]
    weights = x.new_ones(1)
    for layer in cascade.layers:
        next_atoms = []
        next_weights = []
        for atom, weight in zip(atoms, weights, strict=True):
            branch_atoms, branch_weights = enumerate_step_distribution(layer, atom)
            next_atoms.append(branch_atoms)
            next_weights.append(weight * branch_weights)
        atoms = torch.cat(next_atoms)
        weights = torch.cat(next_weights)
    return atoms, weights
