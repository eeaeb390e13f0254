"""A prefill server with a host buffer, whose caches are on the stand-in device."""

import msgspec
import pytest
import stand_in_device
import torch
from caches import RELEASE
from hand_offs import BUFFERED, GPU, OTHER_LAYOUT, STOCK_CPU, hand_off, is_right
from nodes import write_model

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


def test_a_stock_decoder_reads_plain_blocks(node):
    assert is_right(hand_off(node(**BUFFERED, chunk=40), node(**STOCK_CPU), "plain"), tail=torch.nan)


@pytest.mark.parametrize("heads", [1, 2])  # from 0.36 vLLM does not compare the orders of a single head
@pytest.mark.parametrize("decoder", [STOCK_CPU, GPU], ids=["cpu", "gpu"])
def test_only_a_decoder_with_kvpack_takes_a_packing_peer(node, log, tmp_path, decoder, heads):
    model = write_model(tmp_path, heads)
    source = node(model, **BUFFERED, kvpack_send_layout=OWN_LAYOUT)
    assert hand_off(source, node(model, **decoder), "plain") is None
    assert "packed by kvpack_send_layout" in log.text or RELEASE == (0, 31)
    assert is_right(hand_off(source, node(model), "plain"))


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
