"""Find single maps, by matching the boundary of a copy of the foreground to the boundary of the foreground.

A random proposal puts one point of the template on an edge of the image, with the two edges parallel. The best of many
proposals are then aligned as in Lucas–Kanade image registration, at finer and finer blurs. `templates` defines the
terms template, level, variant and node.
"""

from typing import NamedTuple

import numpy as np

from ifsgen.inverse.images.templates import (
    LEVEL_BLURS,
    LEVEL_STRIDES,
    MATCHING_STAGES,
    PREVIEW_POINT_RATIO,
    VARIANT_BLUR_FACTORS,
    TemplatePyramid,
    blur_set,
    select_levels_and_variants,
)
from ifsgen.masks import compute_distance_to_foreground

FINEST_STAGE = len(MATCHING_STAGES) - 1
CHUNK_ELEMENT_COUNT = 32_768  # arrays of this size stay in the processor's cache
# Added to the visibility before dividing by it, so that a fully hidden neighborhood keeps its original intensity.
VISIBILITY_OFFSET = 0.02

# Random proposals. They are first scored on a few template points, and the best go on to the first stage.
PROPOSAL_COUNT = 60_000
PREVIEW_POINT_COUNT = MATCHING_STAGES[0].point_count // PREVIEW_POINT_RATIO
PREVIEW_SURVIVOR_COUNT = 4 * MATCHING_STAGES[0].map_count
MIN_SCALE = 0.07  # a smaller copy has too few cells to match
MIN_LOG_UNIFORM_SCALE = 1.5 * MIN_SCALE
MAX_PROPOSED_SCALE = 0.9
KNOWN_SCALE_LOG_STD = 0.2
# The anisotropy of z ↦ a z + b z̄ is the smaller of a and b over the larger. Its modulus 0.6 gives an aspect ratio of 4.
ANISOTROPY_STD = 0.17
MAX_ANISOTROPY = 0.6
MAX_NORM_PER_SCALE = 4  # a flatter copy has no boundary to match
DUPLICATE_BINS_PER_RADIUS = 50  # maps whose matrices round to the same bins are duplicates

# The score. `excess` is the image's intensity minus the template's.
EXCESS_PENALTY = 44  # a point's agreement counts half at an excess of 0.15
DEFICIT_PENALTY = 6  # for a negative excess, where the copy leaves the foreground
VARIANT_PENALTY_EXPONENT = 0.75  # a more blurred template matches by chance more often

# The alignment.
OVERLAP_DOWNWEIGHTING = 16  # a positive excess may come from another copy, so such points get less weight
ALIGNMENT_DAMPING = 1e-3
ALIGNMENT_STEP_SIZE = 1.4  # on a rough boundary, the plain Gauss–Newton step is too short


class ImageSamples(NamedTuple):
    """The blurred image at the template points of each copy. Each field has the shape `(map_count, point_count)`."""

    intensity: np.ndarray
    gradient_x: np.ndarray
    gradient_y: np.ndarray
    visibility: np.ndarray


class Matcher:
    """Searches the visible part of the image for copies of the foreground.

    Args:
        pyramid: The blurred foreground.
        hidden: The mask of the cells to ignore, because other copies cover them and would hide any boundary there.
            Cells beyond a crop are always ignored.
    """

    def __init__(self, pyramid: TemplatePyramid, hidden: np.ndarray | None = None) -> None:
        self._canvas = pyramid.canvas
        self._templates = pyramid.templates
        self._level_tables = _build_level_tables(pyramid, hidden)
        self._level_shapes = np.array([level.shape for level in pyramid.levels], np.float32)
        self._level_starts = np.cumsum([0, *map(len, self._level_tables)]).astype(np.float32)
        # Viewing each row's four float32 values as one complex128 lets a single `take` fetch them all.
        self._packed_tables = np.concatenate(self._level_tables).view(np.complex128)[:, 0]

    def find_maps(self, extra_proposals: np.ndarray, known_scales: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Return aligned copy matrices by decreasing score.

        Args:
            extra_proposals: Copy matrices to align in addition to the random proposals.
            known_scales: The scales of the maps found so far. If there are any, half of the random proposals get
                similar scales, and the others log-uniform ones.
            rng: The source of the random proposals.
        """
        scales = np.exp(rng.uniform(np.log(MIN_LOG_UNIFORM_SCALE), np.log(MAX_PROPOSED_SCALE), PROPOSAL_COUNT))
        if len(known_scales) > 0:
            similar_scales = rng.choice(known_scales, PROPOSAL_COUNT // 2)
            factors = rng.lognormal(0, KNOWN_SCALE_LOG_STD, PROPOSAL_COUNT // 2)
            scales[::2] = (similar_scales * factors).clip(MIN_SCALE, MAX_PROPOSED_SCALE)
        matrices = self._sample_proposals(scales.astype(np.float32), rng)

        preview_scores = self.compute_scores(matrices, stage_index=0, point_count=PREVIEW_POINT_COUNT)
        matrices = np.concatenate([matrices[np.argsort(-preview_scores)[:PREVIEW_SURVIVOR_COUNT]], extra_proposals])
        for stage_index, stage in enumerate(MATCHING_STAGES):
            best_matrices = self._rank_distinct_maps(matrices, stage_index)[: stage.map_count]
            matrices = self.align_maps(best_matrices, stage.step_count, stage_index)
        return self._rank_distinct_maps(matrices, FINEST_STAGE)

    def compute_scores(
        self, matrices: np.ndarray, stage_index: int = FINEST_STAGE, point_count: int | None = None
    ) -> np.ndarray:
        """Return each map's *boundary score*, which is at most 1.

        It is roughly the fraction of the copy's boundary that lies along a visible edge of the image, minus a penalty
        for the fraction that leaves the foreground. Only the first `point_count` template points are used, if given.
        """
        template = self._templates[stage_index]
        points = template.points[:, :point_count]
        intensities = template.intensities[:, :point_count]
        gradients = template.gradients[..., :point_count]

        scores = np.empty(len(matrices), np.float32)
        chunk_size = CHUNK_ELEMENT_COUNT // points.shape[1]
        for start in range(0, len(matrices), chunk_size):
            chunk = matrices[start : start + chunk_size]
            levels, variants = select_levels_and_variants(self._canvas.compute_scales(chunk) * template.blur)
            image = self._sample_image(chunk, levels, points)

            # Pull the image's gradient g back to the template's whitened coordinates (u, v). Its agreement with the
            # template's gradient t is 2 g·t / (|g|² + |t|²), which is 1 only if the two are equal.
            image_u = image.gradient_x * chunk[:, 0, 0, None] + image.gradient_y * chunk[:, 1, 0, None]
            image_v = image.gradient_x * chunk[:, 0, 1, None] + image.gradient_y * chunk[:, 1, 1, None]
            template_u, template_v = gradients[:, variants]
            squared_norms = image_u**2 + image_v**2 + (template_u**2 + template_v**2 + 1e-12)
            agreement = np.maximum(2 * (image_u * template_u + image_v * template_v) / squared_norms, 0)

            excess = image.intensity - intensities[variants]
            point_scores = agreement**2 / (1 + EXCESS_PENALTY * excess * excess)
            point_scores -= DEFICIT_PENALTY * np.minimum(excess, 0) ** 2
            normalizers = points.shape[1] * VARIANT_BLUR_FACTORS[variants] ** VARIANT_PENALTY_EXPONENT
            scores[start : start + chunk_size] = np.einsum("pn,pn->p", point_scores, image.visibility) / normalizers
        return scores

    def align_maps(self, matrices: np.ndarray, step_count: int, stage_index: int = FINEST_STAGE) -> np.ndarray:
        """Return `matrices` after Gauss–Newton steps on the squared differences between image and template."""
        template = self._templates[stage_index]
        point_count = template.points.shape[1]
        # The outer product of each point with itself, of shape (point_count, 9).
        outer_products = (template.points[:, None] * template.points).reshape(9, -1).T.copy()

        matrices = matrices.copy()
        chunk_size = CHUNK_ELEMENT_COUNT // point_count
        for start in range(0, len(matrices), chunk_size):
            chunk = matrices[start : start + chunk_size]  # a view, which is updated in place
            for _ in range(step_count):
                levels, variants = select_levels_and_variants(self._canvas.compute_scales(chunk) * template.blur)
                image = self._sample_image(chunk, levels, template.points)
                excess = image.intensity - template.intensities[variants]
                weights = image.visibility / (1 + OVERLAP_DOWNWEIGHTING * np.maximum(excess, 0) ** 2) ** 2
                weighted_x = weights * image.gradient_x
                weighted_y = weights * image.gradient_y

                # The normal equations in the six entries of each matrix: three for the x row and three for the y row.
                block_xx = ((weighted_x * image.gradient_x) @ outer_products).reshape(-1, 3, 3)
                block_xy = ((weighted_x * image.gradient_y) @ outer_products).reshape(-1, 3, 3)
                block_yy = ((weighted_y * image.gradient_y) @ outer_products).reshape(-1, 3, 3)
                damping = ALIGNMENT_DAMPING * point_count / LEVEL_BLURS[levels, None, None] ** 2 * np.eye(6)
                hessian = np.block([[block_xx, block_xy], [block_xy, block_yy]]) + damping.astype(np.float32)
                gradient = np.concatenate(
                    [(weighted_x * excess) @ template.points.T, (weighted_y * excess) @ template.points.T], 1
                )
                chunk -= ALIGNMENT_STEP_SIZE * np.linalg.solve(hessian, gradient[..., None]).reshape(-1, 2, 3)
        return matrices

    def _rank_distinct_maps(self, matrices: np.ndarray, stage_index: int) -> np.ndarray:
        """Sort `matrices` by decreasing score, dropping duplicates and maps that are too large, small or flat."""
        canvas = self._canvas
        min_scales = np.maximum(MIN_SCALE, canvas.compute_spectral_norms(matrices) / MAX_NORM_PER_SCALE)
        matrices = matrices[canvas.is_contractive(matrices) & (canvas.compute_scales(matrices) > min_scales)]
        matrices = matrices[np.argsort(-self.compute_scores(matrices, stage_index))]

        # The powers of π are linearly independent over the integers, so the product hashes the six bins to one number.
        bins = np.floor(matrices.reshape(-1, 6) / (canvas.radius / DUPLICATE_BINS_PER_RADIUS))
        _, first_indices = np.unique(bins @ np.pi ** np.arange(6), return_index=True)
        return matrices[np.sort(first_indices)]

    def _sample_proposals(self, scales: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Return copy matrices of the given scales that each put a template point on a visible edge, parallel to it.

        Points and directions are complex numbers here, so the linear part of a map is `z ↦ rotation · (a z + b z̄)`.
        """
        canvas = self._canvas
        template = self._templates[0]
        proposal_count = len(scales)
        levels, _ = select_levels_and_variants(scales * template.blur)
        edge_points, edge_normals = self._sample_visible_edges(levels, rng)

        point_indices = rng.integers(template.points.shape[1], size=proposal_count)
        template_normals = ([1, 1j] @ canvas.whitening.T @ template.gradients[:, 0]).astype(np.complex64)
        template_tangents = 1j * template_normals[point_indices]

        anisotropy_parts = rng.standard_normal((proposal_count, 2), np.float32) * np.float32(ANISOTROPY_STD)
        anisotropy = anisotropy_parts.view(np.complex64)[:, 0]
        anisotropy /= np.maximum(1, np.abs(anisotropy) / MAX_ANISOTROPY)
        is_reflected = rng.random(proposal_count) < 0.5
        a = np.where(is_reflected, anisotropy, 1)
        b = np.where(is_reflected, 1, anisotropy)

        # Rotate the mapped tangent onto the edge's tangent, i · normal. A reflection swaps left and right, so it takes
        # the opposite tangent to keep the foreground on the same side. Then scale: |det| is 1 − |anisotropy|² so far.
        mapped_tangents = a * template_tangents + b * template_tangents.conj()
        rotation = np.where(is_reflected, -edge_normals, edge_normals) * 1j * mapped_tangents.conj()
        rotation *= scales / np.sqrt(1 - np.abs(anisotropy) ** 2) / (np.abs(rotation) + 1e-20)

        # The columns of A are the images of 1 and i.
        linear = np.stack([rotation * (a + b), rotation * (a - b) * 1j], 1) @ canvas.covariance_root.astype(np.float32)
        centroids = edge_points - (linear * template.points[:2, point_indices].T).sum(1)
        complex_matrices = np.column_stack([linear, centroids])
        return np.stack([complex_matrices.real, complex_matrices.imag], 1)

    def _sample_visible_edges(self, levels: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Draw a point from each of `levels`, in proportion to the squared visible gradient.

        Returns:
            The points in cell coordinates and the image's gradients there, both as complex numbers `x + iy`.
        """
        points = np.empty(len(levels), np.complex64)
        gradients = np.empty(len(levels), np.complex64)
        for level in np.unique(levels):
            rows = np.flatnonzero(levels == level)
            table = self._level_tables[level]
            _, gradient_x, gradient_y, visibility = table.T
            cumulative_weights = ((gradient_x**2 + gradient_y**2) * visibility**2).cumsum(dtype=float)
            nodes = cumulative_weights.searchsorted(np.sort(rng.random(len(rows))) * cumulative_weights[-1])
            x, y = np.divmod(nodes, int(self._level_shapes[level, 1]))
            points[rows] = (x + 0.5 + 1j * (y + 0.5)) * LEVEL_STRIDES[level]
            gradients[rows] = gradient_x[nodes] + 1j * gradient_y[nodes]
        return points, gradients

    def _sample_image(self, matrices: np.ndarray, levels: np.ndarray, points: np.ndarray) -> ImageSamples:
        """Look up each map's level at the images of the template `points`, with a first-order interpolation."""
        strides = LEVEL_STRIDES[levels, None].astype(np.float32)
        shapes = self._level_shapes[levels]
        x = np.clip(matrices[:, 0] / strides @ points, 0, shapes[:, :1] - 1)
        y = np.clip(matrices[:, 1] / strides @ points, 0, shapes[:, 1:] - 1)
        node_x = np.floor(x)
        node_y = np.floor(y)

        indices = (node_x * shapes[:, 1:] + node_y + self._level_starts[levels, None]).astype(np.intp)
        rows = self._packed_tables.take(indices)[..., None].view(np.float32)
        intensity, gradient_x, gradient_y, visibility = np.ascontiguousarray(np.moveaxis(rows, -1, 0))
        intensity = intensity + gradient_x * (x - node_x - 0.5) + gradient_y * (y - node_y - 0.5)
        return ImageSamples(intensity, gradient_x / strides, gradient_y / strides, visibility)


def _build_level_tables(pyramid: TemplatePyramid, hidden: np.ndarray | None) -> list[np.ndarray]:
    """Return a table for each level, with one row for each node and the fields of `ImageSamples` as its columns.

    The visibility is the fraction of a node's neighborhood that is neither hidden nor beyond a crop. The intensity is
    the fraction of that visible part that is foreground.
    """
    canvas = pyramid.canvas
    if hidden is None:
        distance_to_hidden = np.full_like(canvas.distance_to_foreground, np.inf)
    else:
        distance_to_hidden = compute_distance_to_foreground(hidden).astype(np.float32)

    tables = []
    for level, blur, stride in zip(pyramid.levels, LEVEL_BLURS, LEVEL_STRIDES, strict=True):
        hidden_fraction = np.zeros_like(level) if hidden is None else blur_set(distance_to_hidden, blur, stride)
        if canvas.is_known.all():
            visibility = 1 - hidden_fraction
        else:
            visibility = 1 - blur_set(np.where(canvas.is_known, distance_to_hidden, 0), blur, stride)
        visible_foreground = (1 + VISIBILITY_OFFSET) * level - hidden_fraction
        intensity = (visible_foreground / (visibility + VISIBILITY_OFFSET)).clip(0, 1)
        tables.append(np.stack([intensity, *np.gradient(intensity), visibility], -1).reshape(-1, 4))
    return tables
