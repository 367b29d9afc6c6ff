"""The CUDA code path, run through the public API on a simulated GPU."""

import numpy as np
import pytest
import torch

import ifsgen
from tests.helpers.clock import install_fake_clock
from tests.helpers.images import EdgeFeatures, PoolingAutoencoder, make_textured_images
from tests.helpers.runs import CrashAtStep
from tests.helpers.simulated_gpu import DeviceError, simulate_gpu

SHORT_TRAINING = {"steps": 2, "batch": 64}
# The dimension of the data, and the settings of `fit`.
JOBS = {
    "cascade": (2, {}),
    "cascade in 6 dimensions": (6, {}),
    "cascade in 80 dimensions": (80, {}),
    "moe": (6, {"model": "moe"}),
    "moe with the Sinkhorn loss": (2, {"model": "moe", "loss": "sinkhorn"}),
    "gated_moe": (2, {"model": "gated_moe"}),
    "affine": (2, {"model": {"name": "affine", "experts": 2}, "train": SHORT_TRAINING | {"seconds": 1}}),
    "resnet": (2, {"model": "resnet"}),
    "resnet_softplus": (6, {"model": {"name": "resnet_softplus", "skip": 0.5}}),
    "transformer": (2, {"model": "transformer"}),
    "bare transformer": (2, {"model": {"name": "transformer", "bare": True}}),
    "transformer in 6 dimensions": (6, {"model": "transformer"}),
}


@pytest.fixture
def gpu():
    with simulate_gpu() as simulated_gpu:
        yield simulated_gpu


def make_points(dim):
    return np.random.default_rng(0).random((300, dim))


def count_fit_synchronizations(gpu, model, train):
    gpu.synchronization_count = 0
    ifsgen.fit(make_points(2), model, train=train)
    return gpu.synchronization_count


@pytest.mark.parametrize(("dim", "settings"), JOBS.values(), ids=JOBS)
def test_every_model_trains_samples_and_loads_on_both_devices(dim, settings, gpu, tmp_path, monkeypatch):
    install_fake_clock(monkeypatch, tick_seconds=0.005)
    model = ifsgen.fit(make_points(dim), out=tmp_path, **({"train": SHORT_TRAINING} | settings))
    assert model.history[-1]["step"] == SHORT_TRAINING["steps"]
    assert all(parameter.is_cuda for parameter in model.system.parameters())

    samples = model.sample(16, seed=0, steps=3)
    assert np.array_equal(ifsgen.load(tmp_path).sample(16, seed=0, steps=3), samples)

    # The simulated device draws the same random numbers as the CPU, which a real one does not.
    cpu_model = ifsgen.load(tmp_path, "cpu")
    assert cpu_model.certificate == model.certificate
    np.testing.assert_allclose(cpu_model.sample(16, seed=0, steps=3), samples, atol=1e-4)


@pytest.mark.parametrize("model_name", ["cascade", "resnet", "moe"])
def test_sampling_is_conditioned_on_a_label(model_name, gpu):
    points = make_points(4)
    model = ifsgen.fit(points, model_name, labels=points[:, 0] > 0.5, train=SHORT_TRAINING)
    assert model.sample(64, seed=0, given={"label": True})[:, 0].mean() > 0.6


@pytest.mark.parametrize(("model_name", "is_certified"), [("cascade", True), ("transformer", False)])
def test_a_report_on_points_is_written_with_or_without_a_certificate(model_name, is_certified, gpu, tmp_path):
    model = ifsgen.fit(make_points(2), {"name": model_name, "bare": not is_certified}, train=SHORT_TRAINING)
    ifsgen.write_report(model, tmp_path)
    assert model.certificate.certified == is_certified
    assert (tmp_path / "samples.png").exists()


def test_an_image_run_resumes_in_both_stages_and_writes_a_report(digits, gpu, tmp_path):
    settings = {"autoencoder": {"steps": 3}, "train": SHORT_TRAINING | {"checkpoint_seconds": 0}}
    with pytest.raises(ZeroDivisionError):
        ifsgen.fit(digits, out=tmp_path, callbacks=[CrashAtStep("autoencoder", 2)], **settings)
    with pytest.raises(ZeroDivisionError):
        ifsgen.resume(tmp_path, digits, callbacks=[CrashAtStep("ifs", 2)])
    model = ifsgen.resume(tmp_path)
    ifsgen.write_report(model, tmp_path)

    assert model.device.type == "cuda"
    assert model.sample(3).shape == (3, 8, 8, 1)
    assert (tmp_path / "samples.png").exists()


def test_perceptual_refinement_and_a_custom_autoencoder_raise_no_device_error(gpu, monkeypatch, registries):
    monkeypatch.setattr("ifsgen.latent.autoencoder.space.load_feature_network", lambda device: EdgeFeatures())
    for autoencoder in {"steps": 8, "width": 4, "latent": 4}, PoolingAutoencoder():
        model = ifsgen.fit(make_textured_images(60), autoencoder=autoencoder, train=SHORT_TRAINING)
        assert model.sample(3).shape == (3, 16, 16, 3)


def test_more_experts_add_no_synchronization(gpu):
    count_with_many = count_fit_synchronizations(gpu, {"experts": 20}, SHORT_TRAINING)
    count_with_few = count_fit_synchronizations(gpu, {"experts": 4}, SHORT_TRAINING)
    assert count_with_few > 0
    assert count_with_many == count_with_few


def test_distributed_training_adds_no_synchronization(gpu, monkeypatch):
    train = SHORT_TRAINING | {"steps": 10}
    single_process_count = count_fit_synchronizations(gpu, "moe", train)
    assert single_process_count > 0

    monkeypatch.setattr("ifsgen.runtime.distributed.get_world_size", lambda: 2)
    monkeypatch.setattr(torch.distributed, "get_backend_config", lambda _: "cpu:gloo,cuda:nccl")
    for collective in "all_reduce", "broadcast", "broadcast_object_list", "barrier":
        monkeypatch.setattr(torch.distributed, collective, lambda *_, **__: None)
    assert count_fit_synchronizations(gpu, "moe", train) == single_process_count


@pytest.mark.parametrize(
    ("target", "faulty_replacement", "message"),
    [
        ("torch.nn.Module.to", lambda self, *_, **__: self, "both devices|other device"),
        ("torch.Tensor.cpu", lambda self: self, "numpy|both devices|other device"),
        ("torch.Generator", lambda *_, cpu_generator=torch.Generator: cpu_generator(), "other device"),
    ],
    ids=["weights left on the CPU", "no copy back to the CPU", "a generator on the CPU"],
)
def test_the_simulation_detects_injected_faults(target, faulty_replacement, message, gpu):
    with pytest.MonkeyPatch.context() as patch, pytest.raises(DeviceError, match=message):
        patch.setattr(target, faulty_replacement)
        ifsgen.fit(make_points(2), train=SHORT_TRAINING).sample(4, steps=2)


def test_the_simulation_allows_cpu_indices_and_scalars_but_not_gpu_indices_into_a_cpu_tensor(gpu):
    values = torch.arange(3.0, device="cuda")
    assert values.is_cuda
    assert (values[torch.tensor([0, 2])] * torch.tensor(2.0)).cpu().numpy().tolist() == [0, 4]
    with pytest.raises(DeviceError):
        torch.ones(3)[values.long()]
