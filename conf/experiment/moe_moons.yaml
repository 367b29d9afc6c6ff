# @package _global_
# The paper's first experiment: an independent MoE on two moons, trained with geomloss's Sinkhorn divergence.
defaults:
  - moons
  - override /model: moe
  - override /loss: sinkhorn

model:
  experts: 16
  hidden: 32
train:
  batch: 512
  steps: 600
  rate: 0.02
