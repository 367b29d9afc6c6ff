# @package _global_
# The same block with an embedding as narrow as the data.
defaults:
  - transformer_wide

model:
  width: 2
