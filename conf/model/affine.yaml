name: affine
