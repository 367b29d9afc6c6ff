"""Find affine maps and their probabilities from samples of the invariant measure, in one to three dimensions.

The points must be *standardized*: centered, with a variance of 1 on average over the axes. All lengths and frequencies
in this package are in those units.

`fit_maps_to_points` searches globally:

1. Tabulate the characteristic function of the points. A system's loss is the squared difference between that function
   and the one of its collage, at a set of frequencies (`fourier_loss`).
2. Draw random systems, and systems with one map for each k-means cluster (`proposals`).
3. Minimize the loss of all of them at once by Levenberg–Marquardt steps (`descent`).
4. Mutate the best systems (`proposals`) and descend again, until the loss stops falling (`evolution`). The search has
   succeeded if the loss is at the *noise floor*: about what the true system would have with this many samples.
5. For more than four maps in the plane, also rasterize the points and run the image search on the result, as it finds
   many maps as easily as few (`rasterization`).
6. If the number of maps is not given, repeat steps 2 to 5 for several numbers, and select among the systems at the
   noise floor by the Bayesian information criterion (`model_selection`, which holds the entry point).

`refine_maps` then optimizes locally, to a higher precision than the Fourier loss can give:

7. Build histograms of the points on grids of halving spacing. A system's loss is the squared Hellinger distance between
   a histogram and that of its collage (`histogram_loss`).
8. Descend on each grid in turn. Then move each map of low probability to where it improves the fit, or else replace it
   by a duplicate of another map (`refinement`, which holds the entry point).
"""
