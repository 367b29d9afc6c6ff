"""Deep networks: a linear embedding, many residual layers, and a linear output projection.

They have no useful Lipschitz bound. After a `NoiseInjection` layer they need none, because the noise certifies them.
"""

from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ifsgen.runtime.devices import autocast_bfloat16
from ifsgen.systems.block import Step
from ifsgen.systems.mixture import MixtureBlock
from ifsgen.systems.norms import project_onto_ball
from ifsgen.systems.selectors import MIN_LOGIT, sample_logistic, sample_uniform, select_categorical
from ifsgen.systems.stored_names import set_stored_names

# The size of an attention head. For the same cost, wider MLPs improve the samples more than wider heads.
HEAD_DIM = 16
# The number of threshold vectors that a training step samples and shares among its rows and layers. Sampling one for
# each row and layer would take a third of the step's time.
TRAINING_THRESHOLD_COUNT = 256
# Component embeddings are stored divided by this factor, which multiplies their effective learning rate. Each one
# receives gradients from only a few rows of a batch.
EMBEDDING_SCALE = 5
# The initial skip connection is this multiple of the identity, so the outputs are diverse from the first step.
INITIAL_SKIP_GAIN = 0.7
# The initial attention logit of a token for itself. Untrained attention is uninformative, so it mostly selects that.
INITIAL_DIAGONAL_BIAS = 3.0
# The factor on an output projection that makes its initial contribution small.
INITIAL_OUTPUT_SCALE = 0.1


class ResidualNetwork(MixtureBlock):
    """The base class of deep networks with mixture components: `x → c_k + s_k (Sx + W_out h_depth)`.

    The residual stream starts at `h_0 = W_in x + e_k`, and each layer adds to it. The component `k` is sampled with
    fixed probabilities. Its embedding `e_k` selects the cluster of the data to generate, and `c_k` and `s_k` are that
    cluster's mean and scale. With a single component the layers must split one Gaussian into all the clusters, which
    they learn many times more slowly.

    A subclass implements `sample_layer_noise` and `apply_layers`. The branch is the pair of `k` and the layers' branch.

    Args:
        dim: The size of a state.
        width: The size of the residual stream.
        component_count: The number of components, which is the setting `model.anchors`.
    """

    skip: Tensor  # (dim, dim): S
    component_means: Tensor  # (component_count, dim): c_k
    component_scales: Tensor  # (component_count, 1): s_k
    log_probs: Tensor  # (component_count,)

    def __init__(self, dim: int, width: int, component_count: int) -> None:
        super().__init__(dim)
        self.embed = nn.Linear(dim, width)
        self.unembed = nn.Linear(width, dim)
        # The embeddings are flat so that Adam trains them. Muon trains every matrix, and does not suit lookup tables.
        self.component_embeddings = nn.Parameter(0.5 / EMBEDDING_SCALE * torch.randn(component_count * width))

        self.register_buffer("skip", INITIAL_SKIP_GAIN * torch.eye(dim))
        self.register_buffer("component_means", torch.zeros(component_count, dim))
        self.register_buffer("component_scales", torch.ones(component_count, 1))
        self.register_buffer("log_probs", torch.zeros(component_count).log_softmax(0))
        set_stored_names(self, component_embeddings="codes", component_means="centres", component_scales="scales")

    def sample_layer_noise(self, n: int, generator: torch.Generator) -> Any:
        """Sample the randomness that the layers need for `n` chains."""
        raise NotImplementedError

    def apply_layers(self, hidden: Tensor, layer_noise: Any) -> Step:
        """Apply all layers to the residual stream `hidden`, of shape `(n, width)`, and return it as `Step.state`."""
        raise NotImplementedError

    def noise(self, n: int, generator: torch.Generator) -> tuple[Tensor, Any]:
        return sample_uniform(generator, n), self.sample_layer_noise(n, generator)

    def step(self, x: Tensor, noise: tuple[Tensor, Any]) -> Step:
        component_noise, layer_noise = noise
        component_indices, component_log_prob = select_categorical(self.log_probs, component_noise)
        standardized_state, layer_branch, layer_log_prob = self.step_standardized(x, component_indices, layer_noise)

        means = self.component_means.index_select(0, component_indices)
        scales = self.component_scales.index_select(0, component_indices)
        state = means.addcmul(scales, standardized_state)
        return Step(state, (component_indices, layer_branch), component_log_prob + layer_log_prob)

    def step_standardized(self, x: Tensor, component_indices: Tensor, layer_noise: Any) -> Step:
        """Compute `Sx + W_out h_depth` for given components: the output before their means and scales are applied.

        Args:
            x: The states, of shape `(n, dim)`.
            component_indices: The component of each state, of shape `(n,)`.
            layer_noise: A result of `sample_layer_noise`.
        """
        hidden = self.embed(x)
        embeddings = self.component_embeddings.view(self.component_count, -1).index_select(0, component_indices)
        hidden.add_(embeddings, alpha=EMBEDDING_SCALE)

        with autocast_bfloat16(x.device) if self._is_training_step() else nullcontext():
            hidden, branch, log_prob = self.apply_layers(hidden, layer_noise)
        return Step(torch.addmm(self.unembed(hidden.to(x)), x, self.skip), branch, log_prob.to(x))

    def get_branch_indices(self, branch: tuple[Tensor, Any]) -> Tensor | None:
        return self.get_component_indices(branch) if self.component_count > 1 else None

    @property
    def component_count(self) -> int:
        return len(self.component_means)

    def get_component_indices(self, branch: tuple[Tensor, Any]) -> Tensor:
        return branch[0]

    def get_logits(self) -> Tensor:
        return self.log_probs

    @torch.no_grad()
    def initialize_components(self, weights: Tensor, means: Tensor, scales: Tensor, skip: Tensor) -> None:
        """Set the components and the skip connection of an untrained network, and scale down its output projection.

        Args:
            weights: The unnormalized probabilities, of shape `(component_count,)`.
            means: `c_k`, of shape `(component_count, dim)`.
            scales: `s_k`, of shape `(component_count, 1)`.
            skip: `S`, of shape `(dim, dim)`, which multiplies states from the right.
        """
        self.log_probs.copy_((weights / weights.sum()).log().clamp(min=MIN_LOGIT))
        self.component_means.copy_(means)
        self.component_scales.copy_(scales)
        self.skip.copy_(skip)

        # Add a random projection of each mean to its embedding, so that nearby components get similar embeddings and
        # share what the layers learn. The means are clipped, because an outlier's would dominate the residual stream.
        clipped_means = project_onto_ball(self.component_means, 2 * self.dim**0.5)
        projected_means = clipped_means @ self.embed.weight.flip(0).T
        self.component_embeddings.add_(projected_means.flatten(), alpha=2.5 / EMBEDDING_SCALE)

        for parameter in self.unembed.parameters():
            parameter.mul_(INITIAL_OUTPUT_SCALE)

    @torch.no_grad()
    def transform_output(self, matrix: Tensor, shift: Tensor) -> bool:
        self.skip.copy_(self.skip @ matrix)
        self.unembed.weight.copy_(matrix.T @ self.unembed.weight)
        self.unembed.bias.copy_(self.unembed.bias @ matrix)
        self.component_means.copy_(self.component_means @ matrix + shift)
        return True

    def _is_training_step(self) -> bool:
        return self.training and torch.is_grad_enabled()


class DeepResNet(ResidualNetwork):
    """A network of `depth` layers `h → h + B relu(Ah + b − τ)`, each with `hidden_dim` units.

    If `threshold_scale` (the setting `model.softness`) is 0, then `τ = 0` and the layers are deterministic. Otherwise
    each threshold `τ` is logistic with that scale, and the mean of a layer is the ordinary softplus layer.
    """

    def __init__(
        self, dim: int, depth: int, width: int, hidden_dim: int, component_count: int = 1, threshold_scale: float = 0.0
    ) -> None:
        super().__init__(dim, width, component_count)
        self.hidden_dim = hidden_dim
        self.threshold_scale = threshold_scale
        self.layers = nn.ModuleList(_Mlp(width, hidden_dim) for _ in range(depth))

    def sample_layer_noise(self, n: int, generator: torch.Generator) -> Tensor | None:
        """Sample the thresholds, of shape `(depth, n, hidden_dim)`, or return None if they are all 0."""
        if not self.threshold_scale:
            return None
        depth = len(self.layers)
        if not self._is_training_step():
            return sample_logistic(generator, depth, n, self.hidden_dim).mul_(self.threshold_scale)

        indices = torch.randint(TRAINING_THRESHOLD_COUNT, (depth, n), generator=generator, device=generator.device)
        thresholds = sample_logistic(generator, TRAINING_THRESHOLD_COUNT, self.hidden_dim).mul_(self.threshold_scale)
        return F.embedding(indices, thresholds)

    def apply_layers(self, hidden: Tensor, layer_noise: Tensor | None) -> Step:
        hidden = _cast_to_autocast_dtype(hidden)
        for index, layer in enumerate(self.layers):
            thresholds = None if layer_noise is None else layer_noise[index].to(hidden)
            hidden = hidden + layer(hidden, thresholds)
        return Step(hidden, layer_noise, hidden.new_zeros(len(hidden)))

    def mean_step(self, x: Tensor) -> Tensor:
        """Return the step of a network that is deterministic. Any other has no mean step in closed form."""
        if self.threshold_scale or self.component_count > 1:
            return super().mean_step(x)
        return self.step(x, (x.new_zeros(len(x), dtype=torch.float64), None)).state


class DeepTransformer(ResidualNetwork):
    """A network of `depth` Transformer layers with sampled attention.

    The residual stream holds `token_count` tokens of size `width`, each of which embeds the whole state.
    """

    def __init__(
        self,
        dim: int,
        depth: int,
        token_count: int,
        width: int,
        head_count: int,
        hidden_dim: int,
        component_count: int = 1,
    ) -> None:
        super().__init__(dim, token_count * width, component_count)
        self.token_count = token_count
        self.head_count = head_count
        self.layers = nn.ModuleList(_AttentionLayer(width, head_count, hidden_dim) for _ in range(depth))

    def sample_layer_noise(self, n: int, generator: torch.Generator) -> Tensor:
        return sample_uniform(generator, len(self.layers), n, self.token_count, self.head_count)

    def apply_layers(self, hidden: Tensor, layer_noise: Tensor) -> Step:
        hidden = _cast_to_autocast_dtype(hidden).unflatten(1, (self.token_count, -1))
        branches = []
        log_probs = []
        for layer, uniform in zip(self.layers, layer_noise, strict=True):
            hidden, branch, log_prob = layer(hidden, uniform)
            branches.append(branch)
            log_probs.append(log_prob)
        return Step(hidden.flatten(1), torch.stack(branches, 1), torch.stack(log_probs, 1).sum(1))


class _Mlp(nn.Module):
    """The map `h → B relu(Ah + b − thresholds)`."""

    def __init__(self, width: int, hidden_dim: int) -> None:
        super().__init__()
        self.up = nn.Linear(width, hidden_dim)
        self.down = nn.Linear(hidden_dim, width, bias=False)

    def forward(self, hidden: Tensor, thresholds: Tensor | None = None) -> Tensor:
        preactivations = self.up(hidden)
        if thresholds is not None:
            preactivations.sub_(thresholds)
        return self.down(preactivations.relu_())


class _AttentionLayer(nn.Module):
    """Attention in which each head of each token samples one token, followed by an MLP.

    The sampling has a straight-through gradient. That estimator is biased, but the variance of the score-function
    estimator is too high for deep networks.
    """

    def __init__(self, width: int, head_count: int, hidden_dim: int) -> None:
        super().__init__()
        self.head_count = head_count
        self.query_key_value = nn.Linear(width, 3 * head_count * HEAD_DIM)
        self.output = nn.Linear(head_count * HEAD_DIM, width, bias=False)
        self.output.weight.data *= INITIAL_OUTPUT_SCALE
        self.diagonal_bias = nn.Parameter(torch.full((head_count,), INITIAL_DIAGONAL_BIAS))
        self.mlp = _Mlp(width, hidden_dim)
        set_stored_names(self, query_key_value="project", diagonal_bias="own")

    def forward(self, hidden: Tensor, uniform: Tensor) -> Step:
        """Update `hidden` `(n, token_count, width)` with the samples `uniform` `(n, token_count, head_count)`."""
        # Each has the shape (n, token_count, head_count, HEAD_DIM).
        queries, keys, values = self.query_key_value(hidden).unflatten(2, (3, self.head_count, -1)).unbind(2)

        # With few tokens, broadcast products and sums are faster than batched products of tiny matrices.
        # The logits have the shape (n, token_count, head_count, token_count).
        logits = (queries[:, :, None] * keys[:, None]).sum(-1).transpose(2, 3) * HEAD_DIM**-0.5
        logits = logits + self.diagonal_bias[:, None] * torch.eye(hidden.shape[1], device=hidden.device)[:, None]
        log_attention = logits.to(torch.promote_types(hidden.dtype, torch.float32)).log_softmax(-1)

        branch, log_prob = select_categorical(log_attention, uniform)
        one_hot = torch.zeros_like(log_attention).scatter_(-1, branch[..., None], 1)
        if log_attention.requires_grad:
            attention = log_attention.exp()
            one_hot = one_hot + (attention - attention.detach())

        sampled_values = (one_hot.to(values).transpose(2, 3)[..., None] * values[:, None]).sum(2)
        hidden = hidden + self.output(sampled_values.flatten(2))
        return Step(hidden + self.mlp(hidden), branch, log_prob.detach().sum((1, 2)))


def _cast_to_autocast_dtype(hidden: Tensor) -> Tensor:
    """Cast the residual stream to bfloat16 under CPU autocast, which saves one cast in every layer."""
    if hidden.device.type == "cpu" and torch.is_autocast_enabled("cpu"):
        return hidden.bfloat16()
    return hidden
