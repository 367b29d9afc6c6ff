"""The cascade: a block that applies a sequence of blocks."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ifsgen.systems.block import PROJECTION_SAFETY_FACTOR, Block, Step, evaluation_mode
from ifsgen.systems.certificate import (
    TOTAL_VARIATION,
    WASSERSTEIN,
    Certificate,
    NoBoundError,
    get_constant,
    select_best_certificate,
)
from ifsgen.systems.gaussian_noise import GaussianNoise
from ifsgen.systems.mixture import MixtureBlock, count_components, get_component_logits
from ifsgen.systems.noise_injection import NoiseInjection
from ifsgen.systems.norms import project_onto_ball
from ifsgen.systems.stored_names import set_stored_names

# The relative change of a row's output that `_is_batch_independent` attributes to float32 rounding.
BATCH_INDEPENDENCE_TOLERANCE = 1e-5


class Cascade(MixtureBlock):
    """The composition of its layers, each of which samples its own branch.

    Its Lipschitz constant is the product of theirs, and its mixture components are those of the last layer.

    Args:
        layers: Blocks of equal `dim`, in the order in which they are applied.
        output_radius: The radius of the ball that outputs are projected onto, if any. With it, a `NoiseInjection`
            layer with Gaussian noise certifies the cascade even if the other layers have no Lipschitz bound.
        is_labeled: Whether each component generates the data of one class label. The contraction constant then also
            holds for the step that samples only the components of any one label.

    Attributes:
        component_labels: The label index of each component if `is_labeled`, and otherwise None. Training sets it.
    """

    component_labels: Tensor | None

    def __init__(self, layers: Sequence[Block], output_radius: float | None = None, is_labeled: bool = False) -> None:
        super().__init__(layers[0].dim)
        self.layers: Any = nn.ModuleList(layers)
        self.output_radius = output_radius
        self.orders = tuple(order for order in Block.orders if all(order in layer.orders for layer in layers))

        component_labels = torch.zeros(self.component_count, dtype=torch.long) if is_labeled else None
        self.register_buffer("component_labels", component_labels)
        set_stored_names(self, component_labels="owned_by")

    def noise(self, n: int, generator: torch.Generator) -> list[Any]:
        return [layer.noise(n, generator) for layer in self.layers]

    def step(self, x: Tensor, noise: list[Any]) -> Step:
        branches = []
        total_log_prob = x.new_zeros(())
        for layer, layer_noise in zip(self.layers, noise, strict=True):
            x, branch, log_prob = layer.step(x, layer_noise)
            branches.append(branch)
            total_log_prob = total_log_prob + log_prob
        return Step(project_onto_ball(x, self.output_radius), branches, total_log_prob)

    def get_branch_indices(self, branch: list[Any]) -> Tensor | None:
        """Return the branch indices of the first layer that has any."""
        for layer, layer_branch in zip(self.layers, branch, strict=True):
            indices = layer.get_branch_indices(layer_branch)
            if indices is not None:
                return indices
        return None

    def get_autoregressive_coefficient(self) -> float | None:
        layer_coefficients = (layer.get_autoregressive_coefficient() for layer in self.layers)
        coefficients = [coefficient for coefficient in layer_coefficients if coefficient is not None]
        return math.prod(coefficients) if coefficients else None

    def get_input_noise(self) -> GaussianNoise | None:
        return _get_gaussian_noise(self.layers[0])

    def get_output_radius(self) -> float | None:
        return self.output_radius

    # The mixture components, which are those of the last layer.

    @property
    def component_count(self) -> int:
        return count_components(self.layers[-1])

    def get_component_indices(self, branch: list[Any]) -> Tensor:
        return self.layers[-1].get_component_indices(branch[-1])

    def get_logits(self) -> Tensor | None:
        return get_component_logits(self.layers[-1])

    def transform_output(self, matrix: Tensor, shift: Tensor) -> bool:
        last_layer = self.layers[-1]
        return isinstance(last_layer, MixtureBlock) and last_layer.transform_output(matrix, shift)

    # Contraction.

    def constant(self, order: int) -> Tensor:
        if self.component_labels is None:
            return torch.stack([layer.constant(order) for layer in self.layers]).prod()

        last_layer = self.layers[-1]
        if not isinstance(last_layer, MixtureBlock):
            raise NoBoundError(f"no Lipschitz bound for each label is known for {type(last_layer).__name__}")

        # The unconditional step is a fixed mixture of the labels' steps, so their maximum constant also bounds it.
        label_groups = self.component_labels.argsort(stable=True).split(self.component_labels.bincount().tolist())
        label_constants = [last_layer.compute_subset_constant(group, order) for group in label_groups if len(group)]
        last_constant = torch.stack(label_constants).max()
        return torch.stack([*(layer.constant(order) for layer in self.layers[:-1]), last_constant]).prod()

    def least_constant(self) -> float:
        return math.prod(layer.least_constant() for layer in self.layers)

    def shrink(self, factor: float) -> None:
        """Distribute `factor` over the layers whose constant can reach 0, or apply it to all if there are none.

        Noise injection layers have priority: a lower `ρ` preserves the moments of the input to the later layers.
        """
        scalable_layers = [layer for layer in self.layers if layer.least_constant() == 0]
        noise_layers = [layer for layer in scalable_layers if layer.get_autoregressive_coefficient() is not None]
        selected_layers = noise_layers or scalable_layers

        if selected_layers:
            for layer in selected_layers:
                layer.shrink(factor ** (1 / len(selected_layers)))
        else:
            for layer in self.layers:
                layer.shrink(factor)

    def get_noise_certificates(self, order: int | None = None) -> list[Certificate]:
        noise_index = self._find_gaussian_noise_layer()
        if self.output_radius is None or noise_index is None:
            return []
        if not all(_is_batch_independent(layer) for layer in self.layers[noise_index + 1 :]):
            return []

        noise = self.layers[noise_index].get_gaussian_noise()
        certificates = []
        # Layers before the noise could increase the Wasserstein distance, but not the total variation distance.
        if noise_index == 0 and order != 2:
            certificates.append(Certificate(noise.compute_wasserstein_constant(self.output_radius), 1, method="noise"))
        if math.isfinite(noise.radius):
            constant = noise.compute_total_variation_constant()
            certificates.append(Certificate(constant, order or 1, method="noise", metric=TOTAL_VARIATION))
        return certificates

    @torch.no_grad()
    def project(self, target: float) -> float:
        noise_index = self._find_gaussian_noise_layer()
        if noise_index is None or not self.get_noise_certificates():
            return super().project(target)

        candidates = self._collect_certificates(None)
        best_constant = get_constant(select_best_certificate(candidates))
        if best_constant <= target:
            return best_constant

        # The total variation constant is not proportional to ρ, so the generic iteration would not find the largest ρ
        # that meets the target. Solve for it in each metric, and use the larger solution.
        wasserstein_constant = min(
            (get_constant(candidate) for candidate in candidates if candidate.metric == WASSERSTEIN), default=math.inf
        )
        if wasserstein_constant >= 1:
            noise_layer = self.layers[noise_index]
            noise = noise_layer.get_gaussian_noise()
            total_variation_factor = noise.solve_autoregressive_coefficient(target) / noise.autoregressive_coefficient
            factor = max(target / wasserstein_constant, total_variation_factor)
            noise_layer.shrink(min(1, PROJECTION_SAFETY_FACTOR * factor))
        return super().project(target)

    def _find_gaussian_noise_layer(self) -> int | None:
        """Return the index of the first layer that injects Gaussian noise, if there is one."""
        for index, layer in enumerate(self.layers):
            if _get_gaussian_noise(layer) is not None:
                return index
        return None


def get_last_layer(block: Block) -> Block:
    """Return the last layer of a cascade, or `block` itself if it is not a cascade."""
    return block.layers[-1] if isinstance(block, Cascade) else block


def sample_last_layer_inputs(block: Block, x: Tensor, generator: torch.Generator) -> Tensor:
    """Sample the inputs that `get_last_layer(block)` receives in a step from the states `x`, of shape `(n, dim)`."""
    if isinstance(block, Cascade):
        for layer in block.layers[:-1]:
            x = layer(x, generator).state
    return x


def get_component_labels(block: Block) -> Tensor | None:
    """Return the buffer with the label index of each component of a labeled cascade, and otherwise None."""
    return block.component_labels if isinstance(block, Cascade) else None


def _get_gaussian_noise(layer: Block) -> GaussianNoise | None:
    return layer.get_gaussian_noise() if isinstance(layer, NoiseInjection) else None


def _is_batch_independent(layer: Block) -> bool:
    """Test whether the outputs for the first half of a batch stay the same when the second half changes.

    A layer that uses batch statistics receives information from other chains, which invalidates the noise certificate.
    """
    device = next(iter(layer.state_dict().values()), torch.empty(0)).device
    reference_weight = next(layer.parameters(), torch.empty(0, device=device))
    generator = torch.Generator(device).manual_seed(0)

    half_size = 4
    batch = torch.randn(2 * half_size, layer.dim, generator=generator, device=device).to(reference_weight)
    modified_batch = torch.cat([batch[:half_size], 3 * batch[half_size:] + 1])
    noise = layer.noise(len(batch), generator)

    def step_first_half(states: Tensor) -> Tensor:
        with evaluation_mode(layer), torch.random.fork_rng(devices=[]):
            return layer.step(states, noise).state[:half_size]

    outputs = step_first_half(batch)
    max_change = (outputs - step_first_half(modified_batch)).abs().max()
    return bool(max_change <= BATCH_INDEPENDENCE_TOLERANCE * (1 + outputs.abs().max()))
