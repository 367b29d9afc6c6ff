"""The collage error between characteristic functions.

If the data has the characteristic function `φ(ω) = E[exp(iω·x)]`, its collage has `Σ p_j exp(iω·b_j) φ(A_jᵀω)`. With
`φ` and its gradient in a table, the loss and its Jacobian cost the same for any number of points. Low frequencies give
wide basins of attraction. High frequencies distinguish a true copy of the data from one that only has the same moments.
"""

from typing import NamedTuple

import numpy as np

from ifsgen.inverse.packing import FloatArray, get_affine_matrices, unpack_maps
from ifsgen.inverse.points.descent import QuadraticModel


class TableResolution(NamedTuple):
    """The resolution of a `CharacteristicFunction`."""

    frequency_step: float
    bin_count: int  # per axis, of the histogram that is transformed
    max_frequency: float


# The table's size is exponential in the dimension, so higher dimensions get coarser tables.
RESOLUTION_BY_DIM = {
    1: TableResolution(frequency_step=0.1, bin_count=1024, max_frequency=80.0),
    2: TableResolution(frequency_step=0.15, bin_count=384, max_frequency=48.0),
    3: TableResolution(frequency_step=0.35, bin_count=64, max_frequency=16.0),
}
# In standard deviations. Outliers beyond it would widen the histogram's bins for all other points.
MAX_COORDINATE = 8.0
NOISE_ESTIMATE_POINT_COUNT = 64  # enough, because their variances are summed over hundreds of frequencies
# In two and three dimensions, the radii of the loss's frequencies are uᵉ for uniform u and e = RADIUS_EXPONENT / dim.
# The value 1 would fill the ball uniformly; a larger one favors low frequencies. In one dimension they are uniform.
RADIUS_EXPONENT = 1.4
PLASTIC_NUMBER = 1.324717957244746  # generates a low-discrepancy sequence in two dimensions, as the golden ratio in one


class CharacteristicFunction:
    """The empirical characteristic function of `points` and its gradient, tabulated on a regular grid of frequencies.

    Args:
        points: Shape `(point_count, dim)`.
        max_frequency: The largest norm of a frequency to be looked up. `RESOLUTION_BY_DIM` may lower it.
    """

    def __init__(self, points: FloatArray, max_frequency: float) -> None:
        self.points = points
        self.dim = points.shape[1]
        resolution = RESOLUTION_BY_DIM[self.dim]
        self.max_frequency = min(max_frequency, resolution.max_frequency)
        self._frequency_step = resolution.frequency_step

        max_node = int(self.max_frequency / self._frequency_step) + 1
        frequencies = self._frequency_step * np.arange(-max_node, max_node + 1, dtype=np.float32)
        self._strides = (len(frequencies) ** np.arange(self.dim)[::-1]).astype(np.float32)

        # Fourier-transform the histogram one axis at a time. `tables` holds φ, followed by its partial derivatives
        # along the axes done so far. Each `tensordot` consumes the leading axis and appends a frequency axis.
        counts, edges_by_axis = np.histogramdd(points.clip(-MAX_COORDINATE, MAX_COORDINATE), resolution.bin_count)
        tables = [(counts / len(points)).astype(np.complex64)]
        for edges in edges_by_axis:
            bin_centers = (edges[1:] + edges[:-1]).astype(np.float32) / 2
            bin_width = edges[1] - edges[0]
            binning_attenuation = np.sinc(frequencies * bin_width / 2 / np.pi)
            basis = _from_polar(1 / binning_attenuation, np.outer(bin_centers, frequencies))
            derivative = np.tensordot(tables[0], 1j * bin_centers[:, None] * basis, (0, 0))
            tables = [*(np.tensordot(table, basis, (0, 0)) for table in tables), derivative]
        self._tables = [table.ravel() for table in tables]

    def evaluate(self, frequencies: np.ndarray) -> tuple[np.ndarray, list[np.ndarray]]:
        """Return `φ` and the list of its partial derivatives, by a first-order expansion at the nearest grid node.

        `frequencies` has the shape `(..., dim, frequency_count)`, and each result has `(..., frequency_count)`.
        """
        nodes = np.rint(frequencies / self._frequency_step)
        zero_frequency_index = len(self._tables[0]) // 2
        indices = (self._strides @ nodes).astype(np.intp) + zero_frequency_index
        values, *derivatives = (table.take(indices, mode="clip") for table in self._tables)

        node_offsets = frequencies - nodes * self._frequency_step
        for axis, derivative in enumerate(derivatives):
            values += derivative * node_offsets[..., axis, :]
        return values, derivatives


class FourierLoss:
    """The loss `g² Σ_ω |Σ_j p_j exp(iω·b_j) φ(A_jᵀω) − φ(ω)|²`, where `g` is the system's collage factor.

    The identity has zero collage error on any data. The *collage factor* `g = 1 / (1 − Σ p_j ‖A_j‖_F² / dim)` keeps
    descent away from it, like the factor `1 / (1 − c)` in the collage theorem.

    Args:
        characteristic_function: The data's `φ`.
        max_frequency: The radius of the ball over which the frequencies `ω` are spread.
        frequency_count: The number of frequencies.
    """

    def __init__(
        self, characteristic_function: CharacteristicFunction, max_frequency: float, frequency_count: int
    ) -> None:
        self._characteristic_function = characteristic_function
        radius = min(max_frequency, characteristic_function.max_frequency)
        unit_frequencies = _generate_half_ball_points(frequency_count, characteristic_function.dim)
        self._frequencies = (radius * unit_frequencies).astype(np.float32)
        self._data_values, _ = characteristic_function.evaluate(self._frequencies)

    def evaluate(self, systems: FloatArray) -> QuadraticModel:
        """Return the loss of each packed system, with its derivatives."""
        loss, gradient, hessian = self._evaluate_without_collage_factor(systems)
        factor, log_factor_gradient = (part.astype(np.float32) for part in _compute_collage_factor(systems))

        # By the product rule, the residual g r has the Jacobian g (J + ∇log g rᵀ).
        cross_term = log_factor_gradient[:, :, None] * (gradient + loss[:, None] * log_factor_gradient / 2)[:, None]
        gradient += loss[:, None] * log_factor_gradient
        hessian += cross_term + cross_term.swapaxes(1, 2)
        return QuadraticModel(loss * factor**2, gradient * factor[:, None] ** 2, hessian * factor[:, None, None] ** 2)

    def estimate_seconds(self, systems: FloatArray) -> float:
        """Return the nominal seconds of one descent step. The coefficients are empirical."""
        parameter_count = systems[0].size
        frequency_count = self._frequencies.shape[1]
        evaluation_cost = frequency_count * (4 + parameter_count / 45)
        solver_cost = parameter_count * (12 + parameter_count / 60)
        return 4e-4 + 1e-9 * len(systems) * parameter_count * (evaluation_cost + solver_cost)

    def estimate_noise_floor(self, system: FloatArray) -> float:
        """Estimate the expected loss of `system` if it were the true one, which is due to the finite sample alone.

        Each residual is a mean over the points of `Σ p_j exp(iω·f_j(x)) − exp(iω·x)`. Under the true system this has
        the expectation 0, so its expected square is the variance of one term divided by the number of points.
        """
        maps = unpack_maps(system)
        all_points = self._characteristic_function.points
        points = all_points[:NOISE_ESTIMATE_POINT_COUNT]
        phases = np.concatenate([points[None], maps.map_points(points)]).astype(np.float32) @ self._frequencies
        coefficients = np.append(-1, maps.probabilities).astype(np.float32)
        real_variances = np.tensordot(coefficients, np.cos(phases), 1).var(0, ddof=1)
        imaginary_variances = np.tensordot(coefficients, np.sin(phases), 1).var(0, ddof=1)

        factors, _ = _compute_collage_factor(system[None])
        return float(np.sum(real_variances + imaginary_variances) / len(all_points) * factors[0] ** 2)

    def _evaluate_without_collage_factor(self, systems: FloatArray) -> QuadraticModel:
        system_count, map_count, parameters_per_map = systems.shape
        dim, frequency_count = self._frequencies.shape

        # [A | b]ᵀω gives Aᵀω in its first `dim` rows and ω·b in its last.
        transposed_matrices = get_affine_matrices(systems).swapaxes(2, 3).astype(np.float32).reshape(-1, dim)
        products = np.dot(transposed_matrices, self._frequencies)
        products = products.reshape(system_count, map_count, dim + 1, frequency_count)
        values, derivatives = self._characteristic_function.evaluate(products[:, :, :dim])
        probabilities = systems[..., -1:].astype(np.float32)
        coefficients = _from_polar(probabilities, products[:, :, dim])
        terms = coefficients * values
        collage_values = terms.sum(1)

        # The derivative in the entry (i, k) of [A | b] is ω_i times a factor that depends only on the column k.
        jacobian = np.empty((system_count, map_count, parameters_per_map, frequency_count), np.complex64)
        complex_frequencies = self._frequencies.astype(np.complex64)
        column_factors = [*(coefficients * derivative for derivative in derivatives), 1j * terms]
        for column, factor in enumerate(column_factors):
            np.multiply(factor[:, :, None], complex_frequencies, out=jacobian[:, :, column : -1 : dim + 1])
        jacobian[:, :, -1] = terms - probabilities * collage_values[:, None]

        # The float32 views count the real and imaginary parts as separate residuals.
        residuals = (collage_values - self._data_values).view(np.float32)
        real_jacobian = jacobian.view(np.float32).reshape(system_count, map_count * parameters_per_map, -1)
        return QuadraticModel.from_residuals(residuals, real_jacobian)


def _compute_collage_factor(systems: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return each system's collage factor `g` (see `FourierLoss`) and the gradient of `log g` in its parameters."""
    linear, _, probabilities = unpack_maps(systems)
    dim = linear.shape[-1]
    squared_scales = np.einsum("bjik,bjik->bj", linear, linear) / dim
    mean_squared_scale = (probabilities * squared_scales).sum(1, keepdims=True)

    mean_gradient = np.zeros_like(systems)
    unpack_maps(mean_gradient).linear[:] = 2 / dim * probabilities[..., None, None] * linear
    mean_gradient[..., -1] = probabilities * (squared_scales - mean_squared_scale)
    return 1 / (1 - mean_squared_scale[:, 0]), mean_gradient.reshape(len(systems), -1) / (1 - mean_squared_scale)


def _from_polar(modulus: np.ndarray, angle: np.ndarray) -> np.ndarray:
    """Return `modulus · exp(i · angle)`. NumPy's real sine and cosine are many times faster than its complex `exp`."""
    result = np.empty(angle.shape, np.complex64)
    result.real = modulus * np.cos(angle)
    result.imag = modulus * np.sin(angle)
    return result


def _generate_half_ball_points(point_count: int, dim: int) -> FloatArray:
    """Return low-discrepancy points in one half of the unit ball, of shape `(dim, point_count)`.

    One half suffices for frequencies, because `φ(−ω)` is the conjugate of `φ(ω)`.
    """
    positions = np.arange(point_count) + 0.5
    if dim == 1:
        return positions[None] / point_count

    if dim == 2:
        angles = np.pi * positions * (5**0.5 - 1) / 2  # steps of the golden ratio
        directions = np.stack([np.cos(angles), np.sin(angles)])
    else:
        angles = 2 * np.pi * positions / PLASTIC_NUMBER
        heights = positions / PLASTIC_NUMBER**2 % 1
        circle_radii = np.sqrt(1 - heights**2)
        directions = np.stack([circle_radii * np.cos(angles), circle_radii * np.sin(angles), heights])
    return directions * (positions / point_count) ** (RADIUS_EXPONENT / dim)
