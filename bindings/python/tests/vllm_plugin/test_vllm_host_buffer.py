"""A prefill server with a host buffer, whose caches are on the stand-in device."""

from types import SimpleNamespace as Some

import msgspec
import pytest
import stand_in_device
import torch
from hand_offs import GPU, OTHER_LAYOUT, STOCK_CPU, hand_off, is_right

from kvpack.vllm import _chunks

BUFFERED = GPU | {"host_buffer": True, "kvpack": "on"}
OWN_LAYOUT = {"vec": "amx", "amx": "vec"}[OTHER_LAYOUT]


@pytest.fixture(autouse=True)
def _device():
    with stand_in_device.installed():
        yield


@pytest.mark.parametrize("layout", ["plain", "vec", "amx"])
def test_every_chunk_arrives(node, log, layout):
    source, decoder = node(**BUFFERED, chunk=40, kvpack_send_layout=layout), node(block_size=128)
    # The last chunk needs a new block or none, with and without a prefix-cache hit.
    for num_tokens in (33, 97, 130, 300):
        assert is_right(hand_off(source, decoder, "plain", num_tokens), num_tokens), num_tokens
    assert log.text.count(f"fills the host buffer: layout {layout}, staged, since") == 1
    assert f"{layout} of 64 tokens to {OWN_LAYOUT} of 128" in log.text


@pytest.mark.parametrize(("kvpack", "is_whole"), [("off", False), ("hook", True)])
def test_vllm_alone_loses_the_rest_of_a_block(node, kvpack, is_whole):
    source = node(**BUFFERED | {"kvpack": kvpack}, chunk=40)
    assert is_right(hand_off(source, node(), "plain")) == is_whole


def test_a_step_saves_from_its_first_token_on_in_each_group():
    """Attention in blocks of 64, and a Mamba state that is followed by two speculative blocks."""
    saved, groups = [], [Some(layer_names=[], kv_cache_spec=Some(block_size=size)) for size in (64, 4096)]
    scheduler = Some(
        use_host_buffer=True,
        vllm_config=Some(
            parallel_config=Some(decode_context_parallel_size=1, prefill_context_parallel_size=1)
        ),
        kv_cache_config=Some(kv_cache_groups=groups),
        _reqs_need_save={"r": None},
        _build_save_meta=lambda _, output: saved.extend(output.scheduled_cached_reqs.new_block_ids),
    )
    _chunks.install(scheduler)
    state = [10, 11, 12]
    for new, computed, resumed, expected in [
        (([1, 2], state), 0, {"r"}, ([1, 2], state)),
        (([3], []), 100, (), ([2, 3], state)),
        (([4], []), 192, (), ([4], state)),
        (None, 64, (), ([2, 3, 4], state)),  # a failed load is computed again
        (([7, 8], [9]), 64, {"r"}, ([7, 8], [9])),  # after a preemption, with a prefix-cache hit
    ]:
        cached = Some(
            req_ids=["r"], new_block_ids=[new], num_computed_tokens=[computed], resumed_req_ids=resumed
        )
        scheduler._build_save_meta(None, Some(scheduled_cached_reqs=cached, scheduled_new_reqs=[]))
        assert (saved.pop(), cached.new_block_ids) == (expected, [new])


def test_a_stock_decoder_reads_plain_blocks(node):
    assert is_right(hand_off(node(**BUFFERED, chunk=40), node(**STOCK_CPU), "plain"), tail=torch.nan)


@pytest.mark.parametrize("decoder", [STOCK_CPU, GPU], ids=["cpu", "gpu"])
def test_a_decoder_without_kvpack_fails_the_handshake_with_a_packing_peer(node, log, decoder):
    assert hand_off(node(**BUFFERED, kvpack_send_layout=OWN_LAYOUT), node(**decoder), "plain") is None
    assert "expects same kv_cache_layout" in log.text


def test_a_decoder_that_only_refuses_takes_its_own_layout_and_no_other(node, log):
    own, other = (node(**BUFFERED, kvpack_send_layout=layout) for layout in (OWN_LAYOUT, OTHER_LAYOUT))
    decoder = node(kvpack="hook")
    assert is_right(hand_off(own, decoder, "plain"), tail=torch.nan)
    assert hand_off(other, decoder, "plain") is None
    assert f"their layout is {OTHER_LAYOUT}, not {OWN_LAYOUT}" in log.text


def test_a_gpu_decoder_refuses_packed_blocks(node, log):
    assert (
        hand_off(node(**BUFFERED, kvpack_send_layout="vec"), node(**GPU | {"kvpack": "on"}), "plain") is None
    )
    assert "this server reads plain rows" in log.text


def test_a_handshake_that_is_encoded_afresh_is_announced_again(node):
    connector = node(**BUFFERED, kvpack_send_layout="vec").worker
    payload = connector.get_handshake_metadata()
    fields = msgspec.msgpack.decode(payload.agent_metadata_bytes)
    payload.agent_metadata_bytes = msgspec.msgpack.encode(
        {k: v for k, v in fields.items() if "kvpack" not in k}
    )
    assert msgspec.msgpack.decode(connector.get_handshake_metadata().agent_metadata_bytes) == fields


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"kvpack_send_layout": "AMX"}, "must be in .'plain',"),
        ({"backend": "ROCM_ATTN"}, "ROCM_ATTN backend is not known to hold plain rows"),
        ({"connector": "NixlPushConnector"}, "the connector pushes"),
        ({"dims": (72,)}, "value_dim to be a multiple of 16"),
    ],
)
def test_a_layout_that_cannot_be_sent_stops_the_server(node, options, cause):
    with pytest.raises(ValueError, match=cause):
        node(**BUFFERED | {"kvpack_send_layout": "amx"} | options)


def test_without_a_host_buffer_the_setting_warns(node, log):
    assert is_right(hand_off(node(**GPU | {"kvpack": "on"}, kvpack_send_layout="vec"), node(), "plain"))
    assert "kvpack_send_layout has no effect" in log.text
