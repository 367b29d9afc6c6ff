# @package _global_
# The cascade on the latents of CIFAR-10.
defaults:
  - override /data: cifar10
  - override /model: cascade

autoencoder:
  latent: 128
