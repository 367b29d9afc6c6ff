"""The space of tables, whose columns may be categories, counts, dates or numbers, with missing values.

The columns are put in an order, and each gets a model of its distribution given some earlier columns, its *parents*.
The code of a cell is `Φ⁻¹(F(cell | parents))`, where `F` is that conditional cumulative distribution function (CDF) and
`Φ` is the standard normal CDF. This is the Rosenblatt transform. If the models are good, the codes are close to
independent standard normals. The base class `Space` whitens the codes into *latents*, and the generative model, an
iterated function system (IFS), fits the dependence that remains in those. Any vector of codes decodes to a valid row.

A table arrives as a float64 matrix. A category is the index of its level, or negative if the level is too rare to be
kept. A date is a number of seconds, and a missing value is NaN.

The modules share these terms:

cell
    The entry of one row in one column. A *grid cell* is different: the interval of numbers that round to one value.
level
    A distinct value of a column, whether the column is categorical or numeric.
atom
    A value with positive probability, which samples reproduce exactly: a category, a missing value, one of a few
    distinct numbers, or a very common number such as 0.
continuous part
    The values of a column that are not atoms. Samples interpolate between them. A column may have none.
supported
    Said of a cell that is an atom or a number of the continuous part. A rare category, for example, is unsupported.
outcome
    The discrete part of a cell: the index of its atom, or the number of atoms if it is in the continuous part.
uniform
    The value `F(cell | parents)`, in [0, 1]. An atom covers an interval of uniforms, and gets a random one of them.
normal score
    `Φ⁻¹` of a value's CDF in its own column, not conditioned on its parents. Trees split numeric parents on it.
jitter
    Uniform noise in [0, 1) that selects a point within the interval that an atom or a rounded value covers.
knots
    The points at which a piecewise linear CDF is given. Its values there are the `cdf_values`.

Samples should not disclose individual rows, so no number or category that fewer than `MIN_GROUP_SIZE` rows share
becomes an atom, and the bounds of a continuous part are moved inward from extreme values that so few rows share.

Read the modules in this order:

- `space`: `TableSpace`, which orders the columns, selects their parents, and encodes and decodes rows.
- `marginals`: one column alone, with its atoms, its rounding and the CDF of its continuous part.
- `conditionals`: one column given its parents. It combines the next four modules.
- `trends`: a regression of the continuous part on the parents.
- `trees`: a decision tree that partitions the rows by their parents.
- `leaf_cdfs`: the distribution of the column in each leaf of that tree.
- `ipf_correction`: a correction of the leaves' probabilities for effects that the tree did not split on.
- `seasonality`: weekday and hour effects in the marginal of a date.
- `serialization`: the keys under which the fitted models are stored.
- `column_diagnostics`: the heuristics by which `space=auto` decides whether all-numeric data needs this space.
"""

from ifsgen.latent.table.space import TableSpace

__all__ = ["TableSpace"]
