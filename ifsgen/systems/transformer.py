"""The single Transformer block as a place-dependent IFS, with attention as its selector."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from ifsgen.systems.block import Block, Step
from ifsgen.systems.certificate import NoBoundError
from ifsgen.systems.norms import compute_diameter, compute_spectral_norm, project_onto_ball
from ifsgen.systems.selectors import sample_uniform, select_categorical


class Attention(NamedTuple):
    """The intermediate results of a Transformer block for `n` states."""

    embeddings: Tensor  # (n, token_count, width)
    log_weights: Tensor  # (n, head_count, token_count, token_count)
    values: Tensor  # (n, head_count, token_count, head_dim)
    mean_values: Tensor  # The attention-weighted means of `values`, with the same shape.


class Transformer(Block):
    """A Transformer block in which each head of each token samples one token instead of averaging over all of them.

    A head of token `i` samples token `ξ` with the attention weight `a_iξ` as its probability. With the embedding
    `h_i = W_in x_i + b_in + position_i`, the values `v_j` and the output projection `O`, the new token is

        W_out (α h_i + Σ_heads O v_ξ + g(h_i + Σ_heads O Σ_j a_ij v_j)) + b_out.

    The MLP `g` receives the attention-weighted mean, so the mean step is exactly the ordinary Transformer block.

    Args:
        token_dim: The size of a token.
        token_count: The number of tokens. A state is their concatenation.
        width: The size of an embedding.
        heads: The number of attention heads. It must divide `width`.
        hidden: The number of hidden units in `g`, or 0 for no MLP.
        skip: The weight `α` of the skip connection.
        radius: The radius of the ball that each input token is projected onto, if any. A certificate requires one.
        positions: Whether to add learned position embeddings.
        of_points: Whether each token is a data point. Otherwise the tokens are equal slices of one latent vector.
    """

    orders = (1,)

    def __init__(
        self,
        token_dim: int,
        token_count: int,
        *,
        width: int,
        heads: int,
        hidden: int,
        skip: float = 1.0,
        radius: float | None = None,
        positions: bool = True,
        of_points: bool = False,
    ) -> None:
        super().__init__(token_count * token_dim)
        self.token_count = token_count
        self.head_count = heads
        self.skip = skip
        self.radius = radius
        self.tokens_are_points = of_points

        self.embed = nn.Linear(token_dim, width)
        self.unembed = nn.Linear(width, token_dim)
        self.query = nn.Linear(width, width)
        self.key = nn.Linear(width, width, bias=False)
        self.value = nn.Linear(width, width, bias=False)
        self.output = nn.Linear(width, width)
        self.position = nn.Parameter(torch.randn(token_count, width)) if positions else None
        self.mlp = nn.Sequential(nn.Linear(width, hidden), nn.ReLU(), nn.Linear(hidden, width)) if hidden else None
        with torch.no_grad():
            self.query.weight.mul_(0.1)  # The initial attention is nearly uniform, so every branch is sampled.

    def noise(self, n: int, generator: torch.Generator) -> Tensor:
        return sample_uniform(generator, n, self.head_count, self.token_count)

    def step(self, x: Tensor, noise: Tensor) -> Step:
        attention = self.compute_attention(x)
        branch, log_prob = select_categorical(attention.log_weights, noise)
        sampled_values = attention.values.gather(2, branch[..., None].expand_as(attention.values))
        return Step(self._compute_output(attention, sampled_values), branch, log_prob.sum((1, 2)))

    def mean_step(self, x: Tensor) -> Tensor:
        attention = self.compute_attention(x)
        return self._compute_output(attention, attention.mean_values)

    def compute_attention(self, x: Tensor) -> Attention:
        """Compute the attention weights and the values for states `x` of shape `(n, dim)`."""
        embeddings = self._embed_tokens(x)
        queries = self._split_heads(self.query(embeddings))
        keys = self._split_heads(self.key(embeddings))
        values = self._split_heads(self.value(embeddings))
        log_weights = (queries * queries.shape[-1] ** -0.5 @ keys.mT).log_softmax(-1)
        return Attention(embeddings, log_weights, values, log_weights.exp() @ values)

    def get_branch_indices(self, branch: Tensor) -> Tensor:
        """Return the token that the first head sampled: for every token if they are points, else for the first."""
        return branch[:, 0].flatten() if self.tokens_are_points else branch[:, 0, 0]

    def constant(self, order: int) -> Tensor:
        """Compute the bound that `docs/theory.md` derives."""
        if self.radius is None:
            raise NoBoundError("attention is Lipschitz only on bounded sets (set model.radius)")
        radius = self.radius
        token_count = self.token_count
        embed_weight = self.embed.weight
        zero_embeddings = self._embed_tokens(embed_weight.new_zeros(1, self.dim))[0]

        def decompose_projection(projection: nn.Linear) -> tuple[Tensor, Tensor]:
            """Return, for each head, the matrix that acts on a token, and the tokens' outputs at the zero state."""
            matrices = self._split_heads((projection.weight @ embed_weight).T)
            return matrices, self._split_heads(projection(zero_embeddings))

        query_matrices, query_offsets = decompose_projection(self.query)
        key_matrices, key_offsets = decompose_projection(self.key)
        value_matrices, value_offsets = decompose_projection(self.value)

        # Bound, for each head, the total variation of all tokens' attention per unit change of the state.
        query_gain = compute_spectral_norm(query_matrices)
        key_gain = compute_spectral_norm(key_matrices)
        max_query_norm = radius * query_gain + query_offsets.norm(dim=-1).amax(-1)
        key_diameter = 2 * radius * key_gain + compute_diameter(key_offsets)
        query_term = token_count**0.5 * query_gain * key_diameter
        key_term = token_count * 2**0.5 * max_query_norm * key_gain
        sensitivity = (query_term + key_term) / 4 * query_matrices.shape[-1] ** -0.5

        def compute_attention_bound(readout: Tensor) -> Tensor:
            """Bound the constant of the attention output after multiplication by the matrix `readout`."""
            head_readouts = self._split_heads(readout @ self.output.weight).mT
            value_gain = compute_spectral_norm(value_matrices @ head_readouts)
            same_branch_term = token_count**0.5 * value_gain
            value_diameter = 2 * radius * value_gain + compute_diameter(value_offsets @ head_readouts)
            return (same_branch_term + sensitivity * value_diameter).sum()

        unembed_weight = self.unembed.weight
        skip_bound = self.skip * compute_spectral_norm(unembed_weight @ embed_weight)
        bound = skip_bound + compute_attention_bound(unembed_weight)
        if self.mlp is None:
            return bound

        up_weight = self.mlp.get_parameter("0.weight")
        down_weight = self.mlp.get_parameter("2.weight")
        down_gain = compute_spectral_norm(unembed_weight @ down_weight)
        up_gain = compute_spectral_norm(up_weight @ embed_weight) + compute_attention_bound(up_weight)
        return bound + down_gain * up_gain

    def shrink(self, factor: float) -> None:
        self.embed.weight.mul_(factor)

    def _embed_tokens(self, x: Tensor) -> Tensor:
        embeddings = self.embed(project_onto_ball(x.unflatten(1, (self.token_count, -1)), self.radius))
        return embeddings if self.position is None else embeddings + self.position

    def _split_heads(self, tensor: Tensor) -> Tensor:
        """Reshape `(..., row_count, width)` to `(..., head_count, row_count, head_dim)`."""
        return tensor.unflatten(-1, (self.head_count, -1)).transpose(-3, -2)

    def _merge_heads(self, values: Tensor) -> Tensor:
        """Concatenate the heads of `values` and apply the output projection."""
        return self.output(values.transpose(1, 2).flatten(2))

    def _compute_output(self, attention: Attention, selected_values: Tensor) -> Tensor:
        hidden = self._merge_heads(selected_values).add(attention.embeddings, alpha=self.skip)
        if self.mlp is not None:
            hidden = hidden + self.mlp(attention.embeddings + self._merge_heads(attention.mean_values))
        return self.unembed(hidden).flatten(1)
