"""Hand-offs between a release's plugin and today's. `.ci/released` puts this among that release's tests."""

import pytest
import released_plugin
from test_vllm_connector import hand_off, is_right
from vllm.platforms.cpu import CpuPlatform

import kvpack.vllm

pytest_plugins = ["test_vllm_connector"]  # where a release may keep its fixtures
PLUGINS = {"released": released_plugin, "today": kvpack.vllm}


@pytest.fixture
def start(node, monkeypatch):
    monkeypatch.setattr(CpuPlatform, "pack_kv_cache", vars(CpuPlatform)["pack_kv_cache"])  # restored after

    def start(plugin, vllm_version, **options):
        monkeypatch.setattr("nodes.register", PLUGINS[plugin].register)
        # Between two versions, the dtype cannot be worked out from vLLM's own hash.
        monkeypatch.setattr("vllm.__version__", vllm_version)
        return node(**options)

    return start


@pytest.mark.parametrize(("prefill", "decode"), [("released", "today"), ("today", "released")])
@pytest.mark.parametrize(
    ("backend", "layout", "setting"),
    [
        pytest.param("CPU_ATTN", "native", {"kvpack_peer_layout": "refuse"}, id="layouts"),
        pytest.param("FLASH_ATTN", "plain", {"kvpack_require_known_dtype": True}, id="dtypes"),
    ],
)
def test_the_decoder_reads_what_its_peer_announces(start, prefill, decode, backend, layout, setting):
    """Each setting refuses a peer that announces nothing."""
    silent, announcing = (start(prefill, "0.32.1", backend=backend, kvpack=mode) for mode in ("off", "on"))
    decoder = start(decode, "0.32.2", **setting)
    assert hand_off(silent, decoder, layout) is None
    assert is_right(hand_off(announcing, decoder, layout))
