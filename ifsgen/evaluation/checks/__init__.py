"""The components of `ifsgen.evaluation.check` and `ifsgen.evaluation.data_check`. Read those two modules first.

- `result`: the fields and the pass criterion that both checks share.
- `inputs`: validation, default tolerances and reference samples for both.
- `cells`: which cells of a system the samples reach.
- `alignment`: the affine map that takes a known attractor onto samples in other coordinates.
- `image_resolution`: the tolerances that an image's stroke width, dot spacing and cropping require.
"""
