name: fractal
