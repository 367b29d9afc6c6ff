"""Training: fitting a `Block` to latents, so that its attractor approximates their distribution.

Training minimizes the *collage error* `W(μ_n, T*μ_n)`: the Wasserstein distance between the training distribution
`μ_n` and the distribution `T*μ_n` after one step of the block from it. If the block contracts with the constant
`c < 1`, its invariant distribution is within `W(μ_n, T*μ_n) / (1 − c)` of the data. The identity map has zero collage
error on any data, so training must also enforce contraction.

A training recipe has three registered parts: an initializer (`train.start`), an objective (`loss`) and a learning rate
schedule (`train.schedule`). Read the modules in this order:

- `stage`: `CollageStage`, which creates the parts, and calls them from the training loop in `ifsgen.runtime.loop`.
- `task`: `Task`, which gives every part the block, the data and batches of both.
- `initializers/`, `objectives/` and `schedules`: the base class and the built-in variants of each part.
- `contraction`: the penalty and the projection that enforce `contraction.target`.

The parts share these numerical routines:

- `moments`: means, covariances, and the affine maps between them.
- `clustering`: the assignment of each row of the data to one mixture component. Its rows form that component's
  *cluster*.
- `smoothing`: Gaussian smoothing of the clusters, which prevents the memorization of rows.
- `calibration`: the final affine correction of the outputs' mean and covariance.
- `factor_model`: the closed-form fit of the trailing coordinates of wide latents.

These terms come from other packages:

- A *block* (`ifsgen.systems.Block`) is a `torch.nn.Module` that applies one random step of the IFS to a batch of
  *states*. A *training step* is an update of its weights.
- *Latents* are the rows of the data after `ifsgen.latent` has encoded and whitened them. *Wide* latents have too many
  dimensions for a dense block, which then acts only on their *leading* principal coordinates. A factor model generates
  the other, *trailing* coordinates (`PrincipalSubspaceBlock`).
- A state is usually one latent. For a Transformer it can be a *context*, the concatenation of several (`Contexts`).
- A step samples a *branch* map from a distribution called the *selector*. In the last layer of most models it samples
  one of several *mixture components* (`MixtureBlock`), such as the *experts* of a `MixtureOfExperts`. The selector of
  the experts is their *gate*. The mixture is *independent* if the gate ignores the state.
- An expert's *frame* is its fixed local coordinate system: its output is `center + output_in_frame @ frame`.
- *Noise injection* is the first layer of most models. It replaces most of the state by Gaussian noise
  (`NoiseInjection`).
- A *certificate* is a proof that the contraction constant is below 1. It comes from a Lipschitz bound on the weights
  or, as a *noise certificate*, from noise injection alone.
"""

from ifsgen.training.initializers import INITIALIZERS, Start
from ifsgen.training.objectives import OBJECTIVES, Objective
from ifsgen.training.schedules import SCHEDULES, Schedule
from ifsgen.training.stage import CollageStage
from ifsgen.training.task import Task

__all__ = ["INITIALIZERS", "OBJECTIVES", "SCHEDULES", "CollageStage", "Objective", "Schedule", "Start", "Task"]
