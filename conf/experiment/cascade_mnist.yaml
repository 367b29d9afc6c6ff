# @package _global_
# The cascade on the latents of MNIST.
defaults:
  - override /data: mnist
  - override /model: cascade

autoencoder:
  latent: 32
