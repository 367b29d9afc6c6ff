# @package _global_
# Both kinds of bound against the latent dimension on MNIST. Run report.py on the directory for the plot.
defaults:
  - override /data: mnist

autoencoder:
  steps: 400
train:
  steps: 300
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      autoencoder.latent: 2,4,8,16,32,64,256
