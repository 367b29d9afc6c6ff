"""All results about an affine model of a fractal image, as its report and `bound.json` present them."""

from dataclasses import dataclass
from typing import Any

from ifsgen.evaluation.metrics.fractal_image import FractalImageFit
from ifsgen.evaluation.rounding import format_upper_bound
from ifsgen.evaluation.verdict import describe_certificate
from ifsgen.systems.certificate import Certificate

# If more of the attractor lies outside the image, the verdict says that the image is cropped.
MAX_UNCROPPED_OUTSIDE_FRACTION = 0.01


@dataclass(frozen=True)
class FractalImageAssessment:
    """The result of `ifsgen.write_report` for an affine model of a fractal image.

    Attributes:
        certificate: The proof of contraction, or the reason why there is none.
        maps: The number of maps.
        picture: How well the attractor matches the image.
    """

    certificate: Certificate
    maps: int
    picture: FractalImageFit

    def to_json(self) -> dict[str, Any]:
        """Return the contents of `bound.json`."""
        results = {"maps": self.maps, "picture": self.picture.to_json(), "verdict": self.verdict()}
        return self.certificate.to_json() | results

    def verdict(self) -> list[str]:
        """Summarize the results in four lines: self-similarity, pixel scores, the collage bound and the certificate."""
        return [
            self._describe_self_similarity(),
            self._describe_pixel_scores(),
            self._describe_collage_bound(),
            describe_certificate(self.certificate),
        ]

    def _describe_self_similarity(self) -> str:
        test = self.picture.likeness
        system = "a system of 1 map" if self.maps == 1 else f"a system of {self.maps} maps"

        if test.self_similar:
            # The check of the pixels is stricter, so this claim states its own accuracy.
            text = (
                f"The image is self-similar (an estimate): {system} reproduces its boundary and its holes to within "
                f"{test.pen + test.gap:.3g} pixels, except for {test.misfit:.3f} mismatched pixels per boundary pixel."
            )
            if self.picture.outside > MAX_UNCROPPED_OUTSIDE_FRACTION:
                text += f" It appears to be cropped, as {self.picture.outside:.0%} of the attractor lies outside it."
            return text

        if test.reproduced:
            objection = "its boundary is smooth" if test.smooth else "solid tiles in place of the copies would too"
            return (
                "The image is not self-similar, except in the trivial sense that small copies can tile any shape "
                f"(an estimate): {system} reproduces it, but {objection}."
            )

        return (
            "The image is not self-similar, as far as the search can tell: it found no system that reproduces the "
            f"image. Its result, {system}, has an estimated {test.misfit:.2f} mismatched pixels per boundary pixel, "
            f"and at most {test.MAX_MISFIT} would pass. "
            "If the image is a fractal, increase train.seconds, leave model.experts unset, or use a finer drawing."
        )

    def _describe_pixel_scores(self) -> str:
        fit = self.picture
        return (
            "With a tolerance of one pixel, the attractor matches the foreground pixels with an estimated F1 score of "
            f"{fit.f1:.3f} (precision {fit.precision:.3f}, recall {fit.recall:.3f})."
        )

    def _describe_collage_bound(self) -> str:
        collage = self.picture.collage
        distance = "Hausdorff distance between the attractor and the foreground pixels"
        estimate = f"{self.picture.hausdorff:.1f} pixels"
        if collage.bound is None:
            return f"There is no Hausdorff collage bound: {collage.reason}. The estimated {distance} is {estimate}."
        return (
            f"The collage theorem proves that the {distance} is at most {format_upper_bound(collage.bound)} pixels. "
            f"The estimated distance is {estimate}."
        )
