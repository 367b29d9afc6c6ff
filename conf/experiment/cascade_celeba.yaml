# @package _global_
# The cascade on the latents of CelebA.
defaults:
  - override /data: celeba
  - override /model: cascade

autoencoder:
  latent: 256
