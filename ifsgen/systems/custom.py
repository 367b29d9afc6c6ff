"""Adapters that turn users' own modules into experts and gates."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ifsgen.systems.certificate import NoBoundError
from ifsgen.systems.experts import Experts
from ifsgen.systems.norms import compute_spectral_norm
from ifsgen.systems.selectors import Gate

# The maximum absolute slope of each activation. It applies to the exact type, because a subclass may compute anything.
ACTIVATION_LIPSCHITZ_BOUNDS: dict[type, float] = {
    nn.Identity: 1,
    nn.ReLU: 1,
    nn.Tanh: 1,
    nn.Sigmoid: 0.25,
    nn.SiLU: 1.0999,
    nn.GELU: 1.13,
}


def compute_lipschitz_bound(module: nn.Module, like: Tensor) -> Tensor:
    """Bound the Lipschitz constant of `module` in the Euclidean norm.

    Args:
        module: A module with a `lipschitz()` method, a `Linear` layer, a known activation, or a `Sequential` of these.
        like: A tensor with the dtype and the device of the result.

    Raises:
        NoBoundError: If `module` is of any other kind.
    """
    lipschitz_method = getattr(module, "lipschitz", None)
    if callable(lipschitz_method):
        return torch.as_tensor(lipschitz_method(), dtype=like.dtype, device=like.device)

    # Hooks, such as those of `torch.nn.utils.spectral_norm`, change what a layer computes. PyTorch has no public way
    # to list them.
    has_hooks = bool(module._forward_hooks or module._forward_pre_hooks)
    if not has_hooks:
        if type(module) is nn.Sequential:
            return torch.stack([like.new_ones(()), *(compute_lipschitz_bound(layer, like) for layer in module)]).prod()
        if type(module) is nn.Linear:
            return compute_spectral_norm(module.weight)
        if type(module) in ACTIVATION_LIPSCHITZ_BOUNDS:
            return like.new_tensor(ACTIVATION_LIPSCHITZ_BOUNDS[type(module)])
    raise NoBoundError(f"no Lipschitz bound is known for {type(module).__name__} (give it a lipschitz() method)")


class ModuleExperts(Experts):
    """Experts that are arbitrary modules.

    Args:
        modules: Each maps the shape `(n, dim)` to `(n, dim)`, and processes the rows independently.
    """

    gain: Tensor  # The factor on the modules' input, which `shrink` lowers.

    def __init__(self, modules: Sequence[nn.Module]) -> None:
        super().__init__()
        self.count = len(modules)
        self.maps = nn.ModuleList(modules)
        self.register_buffer("gain", torch.ones(()))

    def forward(self, x: Tensor, branch: Tensor) -> Tensor:
        sort_order = branch.argsort(stable=True)
        groups = (self.gain * x)[sort_order].split(branch.bincount(minlength=self.count).tolist())
        sorted_outputs = torch.cat([expert(group) for expert, group in zip(self.maps, groups, strict=True)])
        return sorted_outputs[sort_order.argsort()]

    def apply_each(self, x: Tensor) -> Tensor:
        return torch.stack([expert(group) for expert, group in zip(self.maps, self.gain * x, strict=True)])

    def compute_lipschitz_bounds(self) -> Tensor:
        return self.gain * torch.stack([compute_lipschitz_bound(expert, self.gain) for expert in self.maps])

    def shrink(self, factor: float) -> None:
        self.gain.mul_(factor)


class ModuleGate(Gate):
    """A gate that is an arbitrary module.

    Args:
        module: Maps states of shape `(n, dim)` to logits of shape `(n, expert_count)`.
    """

    gain: Tensor  # The factor on the module's input, which `shrink` lowers.

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.logits = module
        self.register_buffer("gain", torch.ones(()))

    def forward(self, x: Tensor) -> Tensor:
        return self.logits(self.gain * x)

    def compute_sensitivity(self) -> Tensor:
        # The difference of two logits changes by at most √2 times the norm of the logit vector's change, and the
        # total variation distance is at most a quarter of the largest such change.
        return self.gain * compute_lipschitz_bound(self.logits, self.gain) * 2**0.5 / 4

    def shrink(self, factor: float) -> None:
        self.gain.mul_(factor)
