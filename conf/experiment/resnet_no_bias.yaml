# @package _global_
# Without biases every branch is linear, so the attractor is a point or a union of cones.
defaults:
  - resnet

model:
  bias: false
