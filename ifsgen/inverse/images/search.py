"""The search for maps under one hypothesis: rounds that each propose maps, align them, and select among them.

Most rounds hide the copies of some selected maps, so that the copies which they partly overlap stand out. The other
rounds hide nothing, so that one map can replace several.
"""

import math

import numpy as np

from ifsgen.inverse.budget import TimeBudget
from ifsgen.inverse.images.cover import MAX_COLLAGE_ERROR, MIN_TRUSTED_SCORE, CandidateMap, Cover, stack_matrices
from ifsgen.inverse.images.hypotheses import ImageHypothesis
from ifsgen.inverse.images.matching import Matcher
from ifsgen.inverse.images.pixel_refinement import PixelFit
from ifsgen.inverse.images.proposals import propose_box_fits, propose_inverse_compositions
from ifsgen.inverse.images.templates import TemplatePyramid
from ifsgen.masks import dilate_mask
from ifsgen.systems.affine import AffineMaps

ROUND_SECONDS = 0.3  # nominal
# The consecutive rounds without progress that end a search: if it has an acceptable fit of trusted maps alone, if it
# has an acceptable fit that includes fillers, and in any case.
MAX_STALLED_ROUNDS_IF_TRUSTED = 4
MAX_STALLED_ROUNDS_WITH_FILLERS = 10
MAX_STALLED_ROUNDS = 20
STALLED_ROUNDS_BEFORE_REFINEMENT = 2
INTERMEDIATE_REFINEMENT_STEP_COUNT = 4
FINAL_REFINEMENT_STEP_COUNT = 20

# An acceptable fit has at most BASE_FILLER_COUNT fillers (untrusted maps), plus one for every two trusted maps.
BASE_FILLER_COUNT = 2
# If all boundary scores are this high, the maps are real, and a higher collage error is due to the drawing.
MIN_CERTAIN_SCORE = 3 * MIN_TRUSTED_SCORE
MAX_COLLAGE_ERROR_IF_CERTAIN = 2 * MAX_COLLAGE_ERROR
# The attractor's error is tested too, because one small missing copy leaves a gap in the attractor at every scale.
MAX_ATTRACTOR_ERROR = 0.15

RANDOM_HIDING_PROBABILITY = 0.6
MAX_COMPOSED_MAP_COUNT = 24  # the number of their compositions is quadratic in this
UNIFORM_SCALING_STEP_COUNT = 5
UNALIGNED_BOX_FIT_COUNT = 30  # matching discards singular maps, so these go to the selection directly


class ImageMapSearch:
    """The search for at most `max_map_count` maps under one hypothesis. `run_rounds` can be called repeatedly.

    Attributes:
        hypothesis: The hypothesis that the search runs under.
        refinement_hypotheses: Those that `refine_on_pixels` tries: `hypothesis`, and any that the caller appends.
        canvas: The working grid.
        cover: The maps found so far.
    """

    def __init__(
        self, hypothesis: ImageHypothesis, max_map_count: int, rng: np.random.Generator, budget: TimeBudget
    ) -> None:
        self.hypothesis = hypothesis
        self.refinement_hypotheses = [hypothesis]
        self.canvas = hypothesis.create_search_canvas()
        self._rng = rng
        self._budget = budget
        self._pyramid = TemplatePyramid(self.canvas, rng)
        self._full_matcher = Matcher(self._pyramid)  # with nothing hidden
        self.cover = Cover(self.canvas, max_map_count, rng)
        self._pixel_fit = PixelFit(self.canvas, dot_spacing=1, rng=rng, budget=budget)  # the canvas has closed the gaps
        self._round_count = 0
        self._stalled_rounds = 0

    def run_rounds(self, max_round_count: float = math.inf, budget_fraction: float = 1) -> None:
        """Run until convergence, for at most `max_round_count` rounds and `budget_fraction` of the remaining time."""
        reserved_seconds = max(0, (1 - budget_fraction) * self._budget.remaining_seconds)
        last_round = self._round_count + max_round_count
        while self._round_count < last_round and self._budget.remaining_seconds > reserved_seconds:
            if self._has_converged():
                break
            self._stalled_rounds = 0 if self._run_round() else self._stalled_rounds + 1

            if self._stalled_rounds == STALLED_ROUNDS_BEFORE_REFINEMENT and self.cover.selected:
                # A slightly misaligned copy leaves thin gaps that fillers would cover, so add more precise maps.
                maps = self.cover.to_maps(self.cover.selected)
                refined = self._pixel_fit.refine_maps(maps, INTERMEDIATE_REFINEMENT_STEP_COUNT)
                if self._add_to_cover(self.canvas.to_copy_matrices(refined.maps)):
                    self._stalled_rounds = 0

            if self.hypothesis.is_cropped and self.cover.trusted:
                samples = self._pixel_fit.sample_attractor(self.cover.to_maps(self.cover.trusted))
                self.cover.extrapolate_beyond_crop(samples)

    def get_maps(self) -> AffineMaps:
        """Return the selected maps in pixel coordinates. At least one map must be selected."""
        return self.canvas.to_pixel_coordinates(self.cover.to_maps(self.cover.selected))

    def has_acceptable_fit(self) -> bool:
        """Return whether the selected maps reproduce the image with few fillers, as enough of those fill any shape."""
        selected = self.cover.selected
        trusted_count = len(self.cover.trusted)
        if trusted_count == 0 or len(selected) - trusted_count > BASE_FILLER_COUNT + trusted_count // 2:
            return False

        is_certain = all(candidate.boundary_score > MIN_CERTAIN_SCORE for candidate in selected)
        max_collage_error = MAX_COLLAGE_ERROR_IF_CERTAIN if is_certain else MAX_COLLAGE_ERROR
        if self.cover.compute_collage_error() >= max_collage_error:
            return False
        return self.compute_attractor_error(self.get_maps()) < MAX_ATTRACTOR_ERROR

    def compute_attractor_error(self, maps: AffineMaps) -> float:
        """Return `PixelFit.compute_error` for maps in pixel coordinates."""
        return self._pixel_fit.compute_error(self.canvas.to_cell_coordinates(maps))

    def refine_on_pixels(self, maps: AffineMaps) -> AffineMaps:
        """Fit maps in pixel coordinates to each of `refinement_hypotheses`, and return the closest fit."""
        fits = []
        losses = []
        for hypothesis in self.refinement_hypotheses:
            canvas = hypothesis.create_refinement_canvas()
            cell_size = np.min(canvas.cell_size)
            pixel_fit = PixelFit(canvas, hypothesis.dot_spacing / cell_size, self._rng, self._budget)
            refined = pixel_fit.refine_maps(canvas.to_cell_coordinates(maps), FINAL_REFINEMENT_STEP_COUNT)
            fits.append(canvas.to_pixel_coordinates(refined.maps))
            losses.append(refined.loss * cell_size**2)  # in squared pixels, to be comparable between canvases
        return fits[np.argmin(losses)]

    def _has_converged(self) -> bool:
        if self._stalled_rounds >= MAX_STALLED_ROUNDS:
            return True
        has_fillers = len(self.cover.trusted) < len(self.cover.selected)
        max_stalled_rounds = MAX_STALLED_ROUNDS_WITH_FILLERS if has_fillers else MAX_STALLED_ROUNDS_IF_TRUSTED
        return self._stalled_rounds >= max_stalled_rounds and self.has_acceptable_fit()

    def _run_round(self) -> bool:
        """Propose, align and select maps once, and return whether the selection improved."""
        canvas = self.canvas
        hidden_maps = self._choose_hidden_maps()
        self._round_count += 1
        self._budget.charge(ROUND_SECONDS)
        hidden = self.cover.compute_covered_mask(hidden_maps)
        matcher = Matcher(self._pyramid, hidden) if hidden_maps else self._full_matcher

        box_fits = propose_box_fits(canvas, canvas.foreground & ~dilate_mask(hidden), self._rng)
        all_trusted = [candidate for candidate in self.cover.selected + self.cover.reserve if candidate.is_trusted]
        compositions = propose_inverse_compositions(canvas, stack_matrices(all_trusted[:MAX_COMPOSED_MAP_COUNT]))

        trusted_matrices = stack_matrices(self.cover.trusted)
        # If the set is symmetric, a rotated copy can also be had without the rotation, which the selection prefers.
        scalings = self._full_matcher.align_maps(
            canvas.to_uniform_scalings(trusted_matrices), UNIFORM_SCALING_STEP_COUNT
        )
        matches = matcher.find_maps(
            np.concatenate([box_fits, compositions]), canvas.compute_scales(trusted_matrices), self._rng
        )
        return self._add_to_cover(np.concatenate([matches, scalings, box_fits[:UNALIGNED_BOX_FIT_COUNT]]))

    def _choose_hidden_maps(self) -> list[CandidateMap]:
        """Return the maps whose copies this round hides, in a cycle of eight rounds."""
        match self._round_count % 8:
            case 0 | 4:
                return self.cover.selected
            case 3:
                return []
            case 7:
                return [candidate for candidate in self.cover.trusted if self._rng.random() < RANDOM_HIDING_PROBABILITY]
            case _:
                return self.cover.trusted

    def _add_to_cover(self, matrices: np.ndarray) -> bool:
        matrices = matrices[self.canvas.is_contractive(matrices)]
        return self.cover.add_maps(matrices, self._full_matcher.compute_scores(matrices))
