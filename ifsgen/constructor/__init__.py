"""Affine iterated function systems, and the ReLU networks φ_k that represent their attractors.

The construction is that of Dym, Sober and Daubechies, "Expression of Fractals Through Neural Network Functions".
Theorem and equation numbers are theirs. `docs/constructor.md` is the manual. The notation:

- `H(A) = ∪ f_j(A)` is the Hutchinson operator. The *attractor* is the compact set that `H` leaves unchanged.
- `C₀` is an *invariant* set: `H(C₀) ⊂ C₀`. It is *nice* if its images `f_j(C₀)` do not overlap.
- `C_k = Hᵏ C₀` is the set at *level* `k`. A *word* is a composition of maps, and its image of `C₀` is a *cell*.
- `T` equals `f_j⁻¹` on cell `j`, and `φ_k` is the network that is ≥ 0 exactly on `C_k`.

The modules, in reading order:

1. Systems. `affine` defines `AffineSystem`, and `catalog` resolves names and paths to one. `files` reads and writes
   the formats of `fractint_format` and `yaml_format`. `validation` checks arguments.
2. The network. `polytope` has the geometry, and `invariant_polytopes` and `nice_sets` find C₀. `level_weights`
   computes the weights of one level, `network` wraps them in a module, and `build` is the entry point.
3. Uses of the network. `construction` gathers the results of the `construct` command, `learned_maps` handles fitted
   maps that overlap or are singular, and `membership` tests points against C_k without a network.
4. The attractor as a set: `contraction` (the collage theorem), `distances`, `dimension`, `rendering` and
   `extreme_points`.
"""

from ifsgen.constructor.affine import AffineSystem
from ifsgen.constructor.build import indicator, plan
from ifsgen.constructor.catalog import CATALOGUE, resolve
from ifsgen.constructor.dimension import box_dimension, similarity_dimension
from ifsgen.constructor.distances import collage_bound
from ifsgen.constructor.invariant_polytopes import NoIndicatorError
from ifsgen.constructor.membership import contains, lift_points
from ifsgen.constructor.network import Indicator, load_indicator
from ifsgen.constructor.nice_sets import NiceSet, base_set, lift, nice_set
from ifsgen.constructor.polytope import Polytope
from ifsgen.constructor.rendering import render

__all__ = [
    "CATALOGUE",
    "AffineSystem",
    "Indicator",
    "NiceSet",
    "NoIndicatorError",
    "Polytope",
    "base_set",
    "box_dimension",
    "collage_bound",
    "contains",
    "indicator",
    "lift",
    "lift_points",
    "load_indicator",
    "nice_set",
    "plan",
    "render",
    "resolve",
    "similarity_dimension",
]
