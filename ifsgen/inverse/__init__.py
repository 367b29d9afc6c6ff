"""The inverse problem: find the affine maps `f_j(x) = A_j x + b_j` and the probabilities `p_j` behind given data.

There are three entry points:

- `fit_maps_to_points` searches for a system whose invariant measure matches samples in one to three dimensions.
- `refine_maps` takes a system that is nearly right to the nearest optimum for such samples.
- `fit_maps_to_image` searches for a system whose attractor matches the foreground of a binary image, as a set.

All three rely on the collage theorem. The *copy* of the data under map `j` is its image `f_j(data)`, and the *collage*
is the union of the copies (for a set) or their mixture with the weights `p_j` (for a measure). If the maps contract and
the collage is close to the data, then so is the attractor. The searches minimize this *collage error*, which is much
cheaper and smoother than the error of the attractor itself. Where that error is needed, the attractor is sampled by the
*chaos game*: a Markov chain that applies map `j` with the probability `p_j` in each step.

Read the modules in this order:

- `packing`: a system as one array, for batched optimization, and sampling of its attractor.
- `budget`, `constraints`, `validation`: the limits on time and on contraction, and the checks of arguments.
- `points`: the search from samples. Its docstring outlines the algorithm.
- `images`: the search from a binary image. Its docstring outlines the algorithm.
- `image_fitting`: runs the image search, and falls back to the point search if the image is not self-similar.

The package uses NumPy, not PyTorch. Thresholds, weights and iteration counts are empirical unless a comment derives
them; `benchmarks/` measures the recovery rates that they give.
"""

from ifsgen.inverse.image_fitting import fit_maps_to_image
from ifsgen.inverse.points.model_selection import fit_maps_to_points
from ifsgen.inverse.points.refinement import refine_maps
from ifsgen.systems.affine import AffineMaps

__all__ = ["AffineMaps", "fit_maps_to_image", "fit_maps_to_points", "refine_maps"]
