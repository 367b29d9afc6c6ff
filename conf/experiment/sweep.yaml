# @package _global_
# The MoE on two moons at four targets. Add seed=0,1,2 to see the variation, then run report.py on the directory.
defaults:
  - moons
  - override /model: moe

model:
  experts: 8
  hidden: 32
train:
  steps: 800
report:
  block: 2000
  blocks: 6
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      contraction.target: 0.3,0.5,0.7,0.9
