"""Experts: the branch maps of a mixture of experts."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ifsgen.runtime.devices import get_chunk_size
from ifsgen.systems.norms import (
    MIN_SQUARED_NORM,
    compute_pairwise_distances,
    compute_rms_gain,
    compute_spectral_norm,
    compute_weighted_gram,
)
from ifsgen.systems.stored_names import set_stored_names

# Up to this many matrix entries per expert, gathering the entries for each point is faster than sorting the points.
MAX_GATHERED_WEIGHT_COUNT = 16
# The number of weights that sampling gathers at once, so that they fit in the CPU cache.
CHUNK_WEIGHT_COUNT = 2**20
MIN_TILES_PER_CHUNK = 8
# The number of points in a tile: small tiles gather weights more often, and large tiles need more padding.
MIN_TILE_SIZE = 4
MAX_TILE_SIZE = 256
# The fraction of a contraction target that `clip_gains` gives to the affine parts. The ReLU parts get the remainder.
AFFINE_TARGET_FRACTION = 0.95
# The largest initial gain of an expert, which keeps a mixture with few experts contractive.
MAX_INITIAL_GAIN = 0.6


class Experts(nn.Module):
    """The base class of `count` maps `w_k` from the state space to itself."""

    count: int

    def forward(self, x: Tensor, branch: Tensor) -> Tensor:
        """Apply expert `branch[i]` to `x[i]`, without evaluating the other experts at that point.

        Args:
            x: The points, of shape `(n, dim)`.
            branch: The expert indices, of shape `(n,)`.
        """
        raise NotImplementedError

    def apply_each(self, x: Tensor) -> Tensor:
        """Apply expert `k` to all the points `x[k]`. The input and the result have the shape `(count, n, dim)`."""
        raise NotImplementedError

    def transform_output(self, matrix: Tensor, shift: Tensor) -> bool:
        """Apply `MixtureBlock.transform_output` to every expert."""
        return False

    def compute_lipschitz_bounds(self) -> Tensor:
        """Compute an upper bound `L_k` on the Lipschitz constant of each expert, of shape `(count,)`."""
        raise NotImplementedError

    def compute_contraction_constant(self, probabilities: Tensor, order: int) -> Tensor:
        """Bound the constant in `W_order` of the system that samples these experts with fixed `probabilities`."""
        return _compute_power_mean(self.compute_lipschitz_bounds(), probabilities, order)

    def compute_difference_bounds(self, lipschitz_bounds: Tensor) -> Tensor:
        """Bound the Lipschitz constant of each difference `w_j − w_k`, in a matrix of shape `(count, count)`.

        Args:
            lipschitz_bounds: The result of `compute_lipschitz_bounds`.
        """
        return lipschitz_bounds + lipschitz_bounds[:, None]

    def shrink(self, factor: float) -> None:
        """Replace each `w_k(x)` by `w_k(factor · x)`."""
        raise NotImplementedError

    def clip_gains(self, probabilities: Tensor, target: float) -> None:
        """Lower the contraction constant to about `target`, with less loss of output variance than `shrink`.

        The default does nothing, because this requires knowledge of the experts' structure.
        """


class MlpExperts(Experts):
    """Experts that each add a one-hidden-layer ReLU network to an affine map:

        w_k(x) = center_k + (x linear_k + offset_k + relu(x up_k + bias_k) down_k) frame_k.

    The term in parentheses is the output in the expert's *frame*, its local coordinate system. The buffers `center`
    and `frame` are set by the initializer and are not trained, so one learning rate suits experts of any scale and
    shape.

    Args:
        dim: The size of a state.
        count: The number of experts.
        hidden_dim: The number of ReLU units per expert. With 0, the experts are affine.
    """

    center: Tensor  # (count, 1, dim)
    frame: Tensor  # (count, dim, dim)

    def __init__(self, dim: int, count: int, hidden_dim: int) -> None:
        super().__init__()
        self.count = count
        self.hidden_dim = hidden_dim

        rotations = torch.linalg.qr(torch.randn(count, dim, dim)).Q
        # With the gain `count^(−1/dim)`, the experts' images of the data together have about the data's volume.
        gain = min(MAX_INITIAL_GAIN, count ** (-1 / dim))
        self.linear = nn.Parameter(gain * rotations.contiguous())
        self.offset = nn.Parameter((1 - gain**2) ** 0.5 * torch.randn(count, 1, dim))
        if hidden_dim:
            self.up = nn.Parameter(torch.randn(count, dim, hidden_dim) / max(dim, hidden_dim) ** 0.5)
            self.bias = nn.Parameter(0.5 * min(1, dim / hidden_dim) ** 0.5 * torch.randn(count, 1, hidden_dim))
            self.down = nn.Parameter(1e-3 * torch.randn(count, hidden_dim, dim))

        self.register_buffer("center", torch.zeros(count, 1, dim))
        self.register_buffer("frame", torch.eye(dim).repeat(count, 1, 1))
        set_stored_names(self, center="centre")

    # Reading and setting the maps.

    def compute_affine_maps(self) -> tuple[Tensor, Tensor]:
        """Return the matrices `(count, dim, dim)` and the offsets `(count, dim)` of the affine parts `A_k x + b_k`."""
        return (self.linear @ self.frame).mT, (self.center + self.offset @ self.frame)[:, 0]

    @torch.no_grad()
    def set_affine_maps(self, linear: Tensor, offset: Tensor, frame: Tensor | None = None) -> None:
        """Set the affine parts to `x → linear[k] @ x + offset[k]`.

        Args:
            linear: Of shape `(count, dim, dim)`.
            offset: Of shape `(count, dim)`.
            frame: New invertible frames, of shape `(count, dim, dim)`, or None to keep the current frames.
        """
        if frame is not None:
            self.frame.copy_(frame)
        self.center.copy_(offset[:, None])
        self.linear.copy_(linear.mT.double() @ self.frame.to(linear.device, torch.float64).inverse())
        self.offset.zero_()

    @torch.no_grad()
    def transform_output(self, matrix: Tensor, shift: Tensor) -> bool:
        self.center.copy_(self.center @ matrix + shift)
        self.frame.copy_(self.frame @ matrix)
        return True

    @torch.no_grad()
    def transform_frame_outputs(self, matrices: Tensor, shifts: Tensor) -> None:
        """Change the weights so that the output `y` of expert `k` in its frame becomes `y @ matrices[k] + shifts[k]`.

        Args:
            matrices: Of shape `(count, dim, dim)`.
            shifts: Of shape `(count, 1, dim)`.
        """
        self.offset.copy_(torch.baddbmm(shifts, self.offset, matrices))
        self.linear.copy_(self.linear @ matrices)
        if self.hidden_dim:
            self.down.copy_(self.down @ matrices)

    # Applying the maps.

    def apply_each_in_frame(self, x: Tensor, expert_indices: Tensor | None = None) -> Tensor:
        """Compute `apply_each` in the frame of each expert, that is, before `frame` and `center` are applied."""
        outputs = torch.baddbmm(select_rows(self.offset, expert_indices), x, select_rows(self.linear, expert_indices))
        if not self.hidden_dim:
            return outputs
        hidden = torch.baddbmm(select_rows(self.bias, expert_indices), x, select_rows(self.up, expert_indices)).relu_()
        return outputs.baddbmm_(hidden, select_rows(self.down, expert_indices))

    def apply_each(self, x: Tensor, expert_indices: Tensor | None = None) -> Tensor:
        """Apply expert `expert_indices[k]`, or by default expert `k`, to all the points `x[k]`."""
        centers = select_rows(self.center, expert_indices)
        frame_outputs = self.apply_each_in_frame(x, expert_indices)
        return torch.baddbmm(centers, frame_outputs, select_rows(self.frame, expert_indices))

    def forward(self, x: Tensor, branch: Tensor) -> Tensor:
        dim = x.shape[1]
        if not self.hidden_dim and dim * dim <= MAX_GATHERED_WEIGHT_COUNT:
            return apply_gathered_affine_maps(*self.compute_affine_maps(), x, branch)

        layout = _compute_tile_layout(branch, self.count)
        tile_count = len(layout.tile_experts)
        tiles = x.index_select(0, layout.slot_points).view(tile_count, layout.tile_size, dim)

        if torch.is_grad_enabled():
            # The backward pass of each chunk would allocate a gradient as large as all the experts.
            tiles_per_chunk = tile_count
        else:
            weights_per_tile = 2 * dim * (dim + self.hidden_dim)
            tiles_per_chunk = max(MIN_TILES_PER_CHUNK, get_chunk_size(CHUNK_WEIGHT_COUNT, x.device) // weights_per_tile)

        chunks = zip(tiles.split(tiles_per_chunk), layout.tile_experts.split(tiles_per_chunk), strict=True)
        chunk_outputs = [self.apply_each(chunk, expert_indices) for chunk, expert_indices in chunks]
        outputs = chunk_outputs[0] if len(chunk_outputs) == 1 else torch.cat(chunk_outputs)
        return outputs.view(-1, dim).index_select(0, layout.point_slots)

    # Contraction. A ReLU's slope lies in [0, 1], so it can be bounded by 1, or written as ½ ± ½.

    def compute_lipschitz_bounds(self, expert_indices: Tensor | None = None) -> Tensor:
        linear = self._multiply_by_frame(self.linear, expert_indices)
        if not self.hidden_dim:
            return compute_spectral_norm(linear)

        up = select_rows(self.up, expert_indices)
        down = self._multiply_by_frame(self.down, expert_indices)
        half_slope_norms = compute_spectral_norm(torch.baddbmm(linear, up, down, alpha=0.5))
        return half_slope_norms + compute_spectral_norm(up) * compute_spectral_norm(down) / 2

    def compute_contraction_constant(
        self, probabilities: Tensor, order: int, expert_indices: Tensor | None = None
    ) -> Tensor:
        """Return the minimum of the eigenvalue bound and the power mean of the experts' Lipschitz bounds.

        Args:
            probabilities: The probability of each expert in `expert_indices`.
            order: The Wasserstein order.
            expert_indices: The experts that are sampled. The default is all of them.
        """
        linear = self._multiply_by_frame(self.linear, expert_indices)
        eigenvalue_bound = compute_rms_gain(linear, probabilities)
        if self.hidden_dim:
            up = select_rows(self.up, expert_indices)
            down = self._multiply_by_frame(self.down, expert_indices)
            relu_gain = compute_rms_gain(up, probabilities * compute_spectral_norm(down) ** 2)
            half_slope_gain = compute_rms_gain(torch.baddbmm(linear, up, down, alpha=0.5), probabilities)
            # Each sum is a valid bound by Minkowski's inequality.
            eigenvalue_bound = torch.minimum(eigenvalue_bound + relu_gain, half_slope_gain + relu_gain / 2)

        if order == 2 and not self.hidden_dim:
            return eigenvalue_bound  # It never exceeds the root mean square of the spectral norms.
        power_mean = _compute_power_mean(self.compute_lipschitz_bounds(expert_indices), probabilities, order)
        return torch.minimum(eigenvalue_bound, power_mean)

    def compute_difference_bounds(self, lipschitz_bounds: Tensor) -> Tensor:
        triangle_bounds = super().compute_difference_bounds(lipschitz_bounds)
        if self.hidden_dim:
            return triangle_bounds
        # The Frobenius norm of a difference of matrices is an upper bound on its spectral norm.
        return torch.minimum(triangle_bounds, compute_pairwise_distances((self.linear @ self.frame).flatten(1)))

    def shrink(self, factor: float) -> None:
        self.linear.mul_(factor)
        if self.hidden_dim:
            self.up.mul_(factor)

    def clip_gains(self, probabilities: Tensor, target: float) -> None:
        """Scale down only the input directions whose gain is too large, and then partly linearize the ReLU parts."""
        relu_linear, _ = self._linearize_relu_parts()
        gram = compute_weighted_gram((self.linear + relu_linear) @ self.frame, probabilities)
        eigenvalues, eigenvectors = torch.linalg.eigh(gram)
        gains = eigenvalues.clamp(min=MIN_SQUARED_NORM).sqrt()
        max_gain = AFFINE_TARGET_FRACTION * target if self.hidden_dim else target

        clipping_matrix = (eigenvectors * (max_gain / gains).clamp(max=1)) @ eigenvectors.T
        self.linear.copy_(clipping_matrix @ self.linear)
        if not self.hidden_dim:
            return
        self.up.copy_(clipping_matrix @ self.up)

        constant = float(self.compute_contraction_constant(probabilities, 2))
        if constant > target:
            # Full linearization would give `linearized_constant`. Interpolate toward it until `target` is met.
            linearized_constant = min(max_gain, float(gains[-1]))
            fraction = (constant - target) / (constant - linearized_constant)
            relu_linear, relu_offset = self._linearize_relu_parts()
            self.linear.add_(relu_linear, alpha=fraction)
            self.offset.add_(relu_offset, alpha=fraction)
            self.down.mul_(1 - fraction)

    def _multiply_by_frame(self, weight: Tensor, expert_indices: Tensor | None) -> Tensor:
        return select_rows(weight, expert_indices) @ select_rows(self.frame, expert_indices)

    def _linearize_relu_parts(self) -> tuple[Tensor, Tensor]:
        """Return the least-squares affine fit (matrices, offsets) to the ReLU parts, for standard Gaussian inputs."""
        if not self.hidden_dim:
            return torch.zeros_like(self.linear), torch.zeros_like(self.offset)

        # The pre-activation of each unit is Gaussian with the mean `bias` and this standard deviation.
        stds = self.up.norm(dim=1, keepdim=True).clamp(min=1e-12)
        z_scores = self.bias / stds
        mean_slopes = torch.special.ndtr(z_scores)
        mean_activations = self.bias * mean_slopes + stds * (-(z_scores**2) / 2).exp() / math.sqrt(2 * math.pi)
        return (self.up * mean_slopes) @ self.down, mean_activations @ self.down


def select_rows(tensor: Tensor, indices: Tensor | None) -> Tensor:
    """Return `tensor[indices]`, or the whole `tensor` if `indices` is None."""
    return tensor if indices is None else tensor.index_select(0, indices)


def apply_gathered_affine_maps(linear: Tensor, offset: Tensor, x: Tensor, branch: Tensor) -> Tensor:
    """Compute `linear[branch[i]] @ x[i] + offset[branch[i]]` for each point, in low dimension.

    It loops over the matrix entries, so that every tensor operation runs over the long axis of points.

    Args:
        linear: Of shape `(map_count, dim, dim)`.
        offset: Of shape `(map_count, dim)`.
        x: The points, of shape `(n, dim)`.
        branch: The map indices, of shape `(n,)`.
    """
    output_coordinates = []
    for matrix_row, offset_entry in zip(linear.permute(1, 2, 0).contiguous(), offset.T.contiguous(), strict=True):
        output_coordinate = offset_entry.index_select(0, branch)
        for matrix_entry, input_coordinate in zip(matrix_row, x.T, strict=True):
            output_coordinate.addcmul_(matrix_entry.index_select(0, branch), input_coordinate)
        output_coordinates.append(output_coordinate)
    return torch.stack(output_coordinates).T


class _TileLayout(NamedTuple):
    """An arrangement of `n` points in tiles of `tile_size` slots, where all points of a tile have the same expert."""

    tile_size: int
    tile_experts: Tensor  # (tile_count,): the expert of each tile.
    point_slots: Tensor  # (n,): the slot of each point.
    slot_points: Tensor  # (tile_count · tile_size,): the point in each slot. Padding slots hold point 0.


def _compute_tile_layout(branch: Tensor, expert_count: int) -> _TileLayout:
    """Group points by their expert indices `branch`, so that one batched matrix product applies all the experts.

    Each expert has at most one partly filled tile, whatever the probabilities are. That bounds the tile count in
    advance, so no value has to be read from the device.
    """
    point_count = len(branch)
    tile_size = max(MIN_TILE_SIZE, min(MAX_TILE_SIZE, point_count // (2 * expert_count)))
    tile_count = min(point_count, point_count // tile_size + expert_count)
    positions = torch.arange(point_count, device=branch.device)

    expert_point_counts = branch.new_zeros(expert_count).index_add_(0, branch, torch.ones_like(branch))
    expert_tile_counts = (expert_point_counts + tile_size - 1) // tile_size
    expert_tile_ends = expert_tile_counts.cumsum(0)
    tile_experts = torch.searchsorted(expert_tile_ends, positions[:tile_count], right=True).clamp_(max=expert_count - 1)

    # A point's slot is its position in sorted order plus the number of padding slots before its expert's first tile.
    sorted_experts, sort_order = branch.short().sort(stable=True)
    first_slots = (expert_tile_ends - expert_tile_counts) * tile_size
    first_positions = expert_point_counts.cumsum(0) - expert_point_counts
    sorted_slots = positions + (first_slots - first_positions).index_select(0, sorted_experts.int())

    point_slots = torch.empty_like(branch).scatter_(0, sort_order, sorted_slots)
    slot_points = branch.new_zeros(tile_count * tile_size).scatter_(0, point_slots, positions)
    return _TileLayout(tile_size, tile_experts, point_slots, slot_points)


def _compute_power_mean(values: Tensor, probabilities: Tensor, order: int) -> Tensor:
    """Compute `(Σ_k probabilities[k] values[k]^order)^(1/order)`."""
    return (probabilities @ values**order) ** (1 / order)
