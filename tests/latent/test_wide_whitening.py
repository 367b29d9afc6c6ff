"""The whitening of wide data along its principal directions."""

import numpy as np
import pytest
import torch

from ifsgen.latent.principal_whitening import WHITENED_DIRECTION_COUNT, fit_principal_whitening
from tests.helpers.embeddings import make_embeddings


@pytest.mark.parametrize(("row_count", "dim"), [(60, 700), (900, 100)])
def test_whitening_is_invertible_and_does_not_amplify_low_variance_directions(row_count, dim):
    data = make_embeddings(2 * row_count, dim)
    data[:, 3] = 7  # The whitening drops this constant column.
    train, held_out = np.split(data, 2)

    whitening = fit_principal_whitening(train)

    held_out_latents = whitening.to_latents(held_out)
    assert held_out_latents.shape == (row_count, dim - 1)
    assert np.allclose(whitening.to_codes(torch.from_numpy(held_out_latents)), held_out)
    assert whitening.can_represent(data)
    assert not whitening.can_represent(data + 1)

    covariance = np.cov(whitening.to_latents(train).T, bias=True)
    assert np.allclose(covariance[:WHITENED_DIRECTION_COUNT], np.eye(dim - 1)[:WHITENED_DIRECTION_COUNT], atol=1e-6)
    assert np.linalg.eigvalsh(covariance)[-1] < 1 + 1e-6
