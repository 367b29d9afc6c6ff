"""Plots and HTML pages. This package only presents results, which `evaluation` and `constructor` compute.

The modules, in reading order:

1. `plotting` has the colors and the matplotlib helpers that all plots share. `fonts` prepares text in any script.
2. The plots: `pictures` (image grids, point sets and animations), `marginals` (the columns of a table), `charts`
   (training curves, bounds and sweeps), `affine` (the maps, collage and attractor of an affine model), and `fractals`
   (the files of the `construct` and `check` commands).
3. The pages: `page` fills a template, `run` writes the report of one run, and `sweep` compares several runs.

The Jinja templates are `run.html`, `picture.html` (an affine model of a fractal image) and `sweep.html`. They extend
`base.html` and share the macros of `parts.html`.
"""
