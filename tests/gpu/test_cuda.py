"""A real GPU gives the same results as the CPU. These tests are skipped without one."""

import numpy as np
import pytest
import torch

import ifsgen
from ifsgen.evaluation.bounds.kernel import GaussianKernel
from ifsgen.runtime.memory import translate_memory_errors
from tests.helpers.blocks import BLOCK_NAMES, make_block
from tests.helpers.models import MODEL_NAMES
from tests.helpers.runs import CHECKPOINTED_SETTINGS, fit_until_crash
from tests.helpers.scores import compute_outlier_fraction
from tests.helpers.stages import make_collage_stage, run_training_step

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")


@pytest.fixture(autouse=True, scope="module")
def visible_devices():
    """Override the fixture of the same name in `conftest.py`, which hides the GPU."""


def move_noise_to_cpu(noise):
    """Copy the result of `Block.noise`, which is a tensor, None, or a nested list or tuple of those."""
    if noise is None:
        return None
    if isinstance(noise, list | tuple):
        return type(noise)(move_noise_to_cpu(part) for part in noise)
    return noise.cpu()


@pytest.mark.parametrize("block_name", BLOCK_NAMES)
def test_a_step_and_a_certificate_agree_with_the_cpu(block_name):
    block = make_block(block_name)
    states = torch.randn(200, block.dim)
    cpu_certificate = block.certificate()

    block.cuda()
    noise = block.noise(200, torch.Generator("cuda").manual_seed(0))
    gpu_result = block.step(states.cuda(), noise).state.cpu()
    assert block.certificate() == cpu_certificate

    block.cpu()
    cpu_result = block.step(states, move_noise_to_cpu(noise)).state
    torch.testing.assert_close(gpu_result, cpu_result, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("model_name", MODEL_NAMES)
def test_a_run_trained_on_the_gpu_loads_on_the_cpu(model_name, digits, tmp_path):
    model = ifsgen.fit(digits, model_name, device="cuda", autoencoder={"steps": 20}, train={"steps": 20}, out=tmp_path)
    assert np.array_equal(model.sample(50, seed=0), ifsgen.load(tmp_path).sample(50, seed=0))

    cpu_model = ifsgen.load(tmp_path, "cpu")
    assert ifsgen.write_report(model, tmp_path).bound.constant == cpu_model.certificate.constant
    latents = model.data.held_out
    assert np.abs(model.decode(latents).astype(int) - cpu_model.decode(latents)).max() <= 2


@pytest.mark.parametrize("model_name", MODEL_NAMES)
def test_a_training_step_does_not_synchronize(model_name):
    stage = make_collage_stage(model_name, 8, "cuda")
    run_training_step(stage, "cuda")  # one-time initialization may synchronize
    previous_parameters = [parameter.clone() for parameter in stage.parameters()]

    torch.cuda.set_sync_debug_mode("error")
    try:
        run_training_step(stage, "cuda")
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert not all(map(torch.equal, previous_parameters, stage.parameters()))


def test_the_sample_quality_matches_the_cpu(moons):
    samples = ifsgen.fit(moons, device="cuda").sample(4000, seed=0)
    assert compute_outlier_fraction(samples, moons) < 0.03
    assert compute_outlier_fraction(moons, samples) < 0.03


def test_tf32_changes_neither_the_certificate_nor_the_kernel_distance(moons, request):
    model = ifsgen.fit(moons, device="cuda", train={"steps": 5})
    states = torch.randn(1000, 32)
    next_states = torch.randn(1000, 4, 32)
    float32_certificate = model.system.certificate()
    cpu_bounds = GaussianKernel(states).compute_bounds(states, next_states, 0.05)

    request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
    torch.set_float32_matmul_precision("high")  # enables TF32
    assert model.system.certificate() == float32_certificate
    gpu_bounds = GaussianKernel(states.cuda()).compute_bounds(states.cuda(), next_states.cuda(), 0.05)
    assert gpu_bounds == pytest.approx(cpu_bounds, abs=1e-5)


@pytest.mark.parametrize("stage", ["autoencoder", "ifs"])
@pytest.mark.parametrize(("fit_device", "resume_device"), [("cuda", "cuda"), ("cuda", "cpu"), ("cpu", "cuda")])
def test_a_stopped_run_resumes_on_either_device(stage, fit_device, resume_device, digits, tmp_path):
    fit_until_crash(digits, tmp_path, stage, 7, device=fit_device, **CHECKPOINTED_SETTINGS)
    model = ifsgen.resume(tmp_path, digits, device=resume_device)

    assert model.device.type == resume_device
    assert model.certificate.certified
    # One row for each of the steps 0 to 12, and a last one when the stage ends.
    assert [row["step"] for row in model.history if row["stage"] == stage] == [*range(13), 12]


def test_a_cuda_out_of_memory_error_is_translated():
    with pytest.raises(ifsgen.IfsgenError, match="the GPU ran out of memory"), translate_memory_errors():
        torch.empty(2**42, device="cuda")
