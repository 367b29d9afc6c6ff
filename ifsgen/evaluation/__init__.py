"""Measure how well a model fits its data. The inputs are blocks and arrays, and the results are dataclasses.

Read in this order:

1. `assessment`: all results for a model trained on samples. `verdict` turns them into sentences.
2. `bounds`: confidence bounds on the distance from the data distribution, and the proved collage bound for an image.
3. `metrics`: estimates without a guarantee, such as precision, recall and the fraction of near copies.
4. `fractal_image_assessment`: the results and the verdict for an affine model of a fractal image.
5. `check` and `data_check`: pass-or-fail comparisons of points with an attractor and its network φ_k. They are built
   on `checks`.

`duplicates` finds repeated rows, and `rounding` formats bounds so that they remain bounds.

The field names of the result classes are the keys of `bound.json` and `check.json`, so renaming one changes those
files.
"""
