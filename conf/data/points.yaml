name: points
