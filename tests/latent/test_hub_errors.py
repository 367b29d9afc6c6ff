"""Failed downloads from Hugging Face. The download function is patched, so no test opens a connection."""

import pytest
import torch

import ifsgen
from ifsgen import IfsgenError
from ifsgen.evaluation.metrics.features import PretrainedFeatures
from ifsgen.latent.autoencoder.hub import HubError, translate_hub_errors
from ifsgen.latent.autoencoder.space import AutoencoderSpace
from tests.helpers.images import make_textured_images

NO_TRAINING = {"steps": 0}
ETAG_TIMEOUT_SECONDS = 1


@pytest.fixture
def fail_downloads(monkeypatch):
    """Return a function that makes a module's downloads raise an error of the hub's HTTP client."""
    http_client = pytest.importorskip("httpx2")
    constants = pytest.importorskip("huggingface_hub.constants")
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", ETAG_TIMEOUT_SECONDS)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)

    def patch_download(module_name, error_name):
        def raise_http_error(*_, **__):
            raise getattr(http_client, error_name)("the download failed")

        monkeypatch.setattr(pytest.importorskip(module_name), "hf_hub_download", raise_http_error)

    return patch_download


@pytest.mark.parametrize("error_name", ["ProxyError", "RemoteProtocolError"])
def test_sharpening_is_skipped_with_a_note_before_any_training(error_name, fail_downloads, monkeypatch):
    events = []

    class NoteRecorder(ifsgen.Callback):
        def on_note(self, text):
            events.append(text)

    fail_downloads("timm.models._hub", error_name)
    monkeypatch.setattr(AutoencoderSpace, "_train_reconstruction", lambda *_: events.append("training"))
    autoencoder = {"latent": 4, "width": 8, "steps": 1, "sharpen": 1}
    model = ifsgen.fit(make_textured_images(80), autoencoder=autoencoder, train=NO_TRAINING, callbacks=[NoteRecorder()])

    assert f"({error_name}), so the decoder is not sharpened" in events[0]
    assert events[1] == "training"
    assert not model.data.space.is_sharpened


def test_pretrained_autoencoder_raises_a_one_line_error(fail_downloads, digits):
    fail_downloads("diffusers.configuration_utils", "ProxyError")
    with pytest.raises(IfsgenError, match=r"^cannot load owner/vae \(\w+\); check the network connection.*weights\.$"):
        ifsgen.fit(digits, autoencoder={"pretrained": "owner/vae"}, train=NO_TRAINING)


def test_report_features_raise_a_one_line_error(fail_downloads):
    fail_downloads("timm.models._hub", "ProxyError")
    with pytest.raises(IfsgenError, match=r"^cannot load owner/network from Hugging Face \(ProxyError\); .*features"):
        PretrainedFeatures("owner/network", torch.device("cpu"))


def test_failed_allocation_is_not_reported_as_a_failed_download():
    with pytest.raises(IfsgenError, match="out of memory") as error, translate_hub_errors("owner/network", "retry"):
        raise MemoryError
    assert not isinstance(error.value, HubError)
