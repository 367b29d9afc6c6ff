"""Read one image of a fractal (`data=picture`) as the set of its foreground pixels.

`reader` runs the steps, so read it first. The steps are:

1. `borders`: find the region inside any frame or plot axes, with `background` choosing the background color.
2. `segmentation`: measure each pixel's contrast with the background, and threshold it into a foreground mask.
3. `axes_removal`: in a plot, erase the grid lines and ticks inside the axes.

`colors` holds the color comparisons that they share. The thresholds of these heuristics are empirical.
"""
