# @package _global_
defaults:
  - override /model: affine

data:
  name: picture

contraction:
  target: 0.99 # the one large map of a spiral hardly contracts
