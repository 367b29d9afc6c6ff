# @package _global_
# What the 2-D experiments share: two moons and random initial weights.
defaults:
  - override /data: moons

data:
  points: 36_000
  held_out: 0.44
train:
  start: random
