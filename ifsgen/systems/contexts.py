"""The conversion between data points and the states of a system."""

from typing import NamedTuple

from torch import Tensor


class Contexts(NamedTuple):
    """The layout of data points in a state.

    A state is usually one point. For a Transformer with `model.context=points` it is a *context*: the concatenation
    of several points.
    """

    point_dim: int
    state_dim: int

    @property
    def points_per_state(self) -> int:
        return self.state_dim // self.point_dim

    def count_states(self, point_count: int) -> int:
        """Return the minimum number of states that hold `point_count` points."""
        return -(-point_count // self.points_per_state)

    def to_states(self, points: Tensor) -> Tensor:
        """Reshape `(n, point_dim)` to `(n // points_per_state, state_dim)`, and drop the remaining points."""
        used_count = len(points) - len(points) % self.points_per_state
        return points[:used_count].reshape(-1, self.state_dim)

    def to_points(self, states: Tensor) -> Tensor:
        """Reshape `(n, state_dim)` to `(n · points_per_state, point_dim)`."""
        return states.reshape(-1, self.point_dim)
