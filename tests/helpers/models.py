"""The values of `model=` for tests that cover every built-in model."""

MODEL_NAMES = ["cascade", "moe", "gated_moe", "affine", "resnet", "resnet_softplus", "transformer"]
