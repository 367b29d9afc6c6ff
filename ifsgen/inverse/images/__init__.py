"""Find the fewest affine maps whose attractor is the foreground of a binary image.

Each map of the true system puts a complete copy of the foreground inside the foreground. Wherever no other copy
overlaps it, the boundary of that copy is part of the boundary of the foreground. So the maps can be found one at a
time, however many there are, by matching the image against itself. It uses only the support, not the point density.

In this package, masks are indexed `[x, y]` with y up, and points are `(x, y)`.

1. Form *hypotheses* about how the image was drawn: exactly, cropped, with a thick stroke, with too few points,
   stretched, or with few levels of recursion (`hypotheses`; `thinning` undoes a thick stroke).
2. Under one hypothesis, crop and downsample the foreground to a working grid of *cells* (`canvas`).
3. Propose random maps that put an edge of the copy on an edge of the foreground (`matching`). Add maps that fill the
   regions that are still uncovered, and compositions of the maps found so far with their inverses (`proposals`).
4. Align the best proposals by Gauss–Newton steps (`matching`), on less and less blurred images (`templates`).
5. From all aligned maps so far, select a few whose copies cover the foreground and little else (`cover` defines the
   costs, and `set_cover` minimizes them).
6. Repeat steps 3 to 5, which make one *round*, until the selection stops improving (`search`).
7. Run a few rounds under each plausible hypothesis, and continue with the best (`hypothesis_selection`).
8. Fit the attractor of the selected maps to the pixels, to sub-pixel precision (`pixel_refinement`).

The entry point is `ifsgen.inverse.image_fitting.fit_maps_to_image`.
"""
