"""Estimates of sample quality. None of them is a bound.

For every model trained on samples:

- `quality`: precision, recall and near copies, in the latent space. Read this first.
- `recursion`: the same scores after 1, 2, 4, … steps, and whether the model is nearly memoryless.
- `autocorrelation`: the autocorrelation of the latent state on the attractor.

For one modality:

- Tables: `tables` compares decoded rows by a classifier, and by the dependence between columns.
- Images: `reconstruction` scores the autoencoder, `error_attribution` compares its error with that of the IFS, and
  `features` computes the Fréchet distance on a pretrained network.
- Fractal images: `fractal_image` compares an attractor with the image, and `self_similarity` tests whether the image
  is self-similar.
"""
