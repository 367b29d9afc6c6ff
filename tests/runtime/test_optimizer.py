"""Muon's step, compared with a computation from the singular value decomposition."""

import pytest
import torch

from ifsgen.runtime.optimizer import Optimizer


@pytest.mark.parametrize("shape", [(40, 300), (300, 40), (16, 3, 4, 4)])
@pytest.mark.parametrize("rank", [2, 16])
def test_muon_applies_newton_schulz_polynomial_to_each_singular_value(shape, rank, generator):
    parameter = torch.zeros(shape, requires_grad=True)
    row_count, column_count = parameter.flatten(1).shape
    left_factor = torch.randn(row_count, rank, generator=generator)
    gradient = left_factor @ torch.randn(rank, column_count, generator=generator)

    left_vectors, singular_values, right_vectors = torch.linalg.svd(gradient.double(), full_matrices=False)
    singular_values = singular_values / singular_values.norm()
    for _ in range(4):
        singular_values = 3.4445 * singular_values - 4.775 * singular_values**3 + 2.0315 * singular_values**5
    expected_update = left_vectors * singular_values @ right_vectors

    parameter.grad = 1e-4 * gradient.view(shape)  # The update does not depend on the gradient's scale.
    unit_step_learning_rate = 5 / max(row_count, column_count) ** 0.5
    Optimizer([parameter], muon=True).step(unit_step_learning_rate)
    torch.testing.assert_close(-parameter.detach().flatten(1).double(), expected_update, atol=1e-3, rtol=0)


def test_muon_does_not_change_parameter_with_zero_gradient():
    parameter = torch.ones(4, 8, requires_grad=True)
    parameter.grad = torch.zeros(4, 8)
    Optimizer([parameter], muon=True).step(0.1)
    assert parameter.eq(1).all()
