"""A prefill server with a host buffer, whose caches are on the stand-in device."""

import os
import pickle
import time
from functools import partial

import msgspec
import pytest
import stand_in_device
import torch
from caches import BLOCKS, RELEASE, Full, Window, convolution_after
from hand_offs import (
    BUFFERED,
    GDN,
    GEMMA,
    GPU,
    MAMBA,
    OTHER_LAYOUT,
    STOCK_CPU,
    STOCK_GPU,
    THROUGH_NIXL,
    hand_off,
    hybrid_is_right,
    is_right,
    plain_blocks,
    prefill,
    window_is_right,
)
from nodes import write_model

from kvpack.vllm import fixes
from kvpack.vllm.nixl import saver

BUFFERED = BUFFERED | THROUGH_NIXL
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


@pytest.mark.parametrize("layout", ["plain", "vec"])
@pytest.mark.parametrize(
    "layers", [GEMMA, {"groups": [Window(scale=2), Full()], "dims": (128,)}], ids=["alike", "unlike-blocks"]
)
def test_a_sliding_window_hybrid(node, layers, layout):
    source, decoder = node(**BUFFERED, **layers, chunk=100, kvpack_send_layout=layout), node(**layers)
    for num_tokens in (97, 290, 400):
        arrived = hand_off(source, decoder, "plain", num_tokens)
        assert window_is_right(arrived, num_tokens, num_tokens - 150), num_tokens
        assert is_right(arrived[-1:], num_tokens), num_tokens


@pytest.mark.parametrize("peer", [{}, {"block_size": 128, "kernel_block_size": 32}], ids=["whole", "split"])
@pytest.mark.parametrize(("hybrid", "layout"), [(MAMBA, "plain"), (GDN, "vec")], ids=["mamba", "gdn-packed"])
def test_a_hybrid_with_padded_pages_of_state(node, hybrid, layout, peer):
    source, decoder = node(**BUFFERED, **hybrid, **peer, chunk=50, kvpack_send_layout=layout), node(**hybrid)
    for num_tokens in (30, 200):
        layers = hand_off(source, decoder, "plain", num_tokens)
        assert hybrid_is_right(decoder, layers, num_tokens, is_transposed=hybrid is GDN), num_tokens


@pytest.mark.parametrize("source", [BUFFERED, GPU], ids=["buffered", "direct"])
def test_a_gpu_decoder_with_a_host_buffer_leaves_other_blocks_alone(node, source):
    layers = MAMBA | {"block_size": 128, "kernel_block_size": 32}
    source, decoder = node(**source, **layers), node(**BUFFERED, **layers)
    hand_off(source, decoder, "plain", 100)
    convolution, _ = decoder.layers.read_states(decoder.caches["layers.0.attn"][:2])
    attention = decoder.caches["layers.1.attn"]
    assert (convolution == convolution_after(99)[:, None]).all()
    assert attention[8:11].equal(plain_blocks(attention, 3, 96, 0))
    assert attention[:4].isnan().all()
    assert attention[12:].isnan().all()


@pytest.mark.parametrize("order", ["LBHNC", "LBNHC", "BLHNC"])
def test_a_page_is_in_the_order_of_vllms_own_buffer(node, order):
    source, decoder = node(**BUFFERED, order=order), node(**BUFFERED | STOCK_GPU, order=order)
    assert all(
        layer.equal(plain_blocks(layer, 2, 128, 0)) for layer in hand_off(source, decoder, "plain", 128)
    )


@pytest.mark.parametrize("least_bytes", [1, 1 << 40], ids=["meanwhile", "at-the-end"])
@pytest.mark.parametrize("announced", [(), (0, 1, 2), (0, 2, 2, 0)], ids=["in-a-graph", "once", "twice"])
def test_a_layer_is_saved_after_its_last_write(node, monkeypatch, announced, least_bytes):
    monkeypatch.setattr(saver, "_LEAST_BYTES", least_bytes)
    source, decoder, copies = node(**BUFFERED), node(), []
    names = list(source.caches)

    def forward(*_):
        """A layer is empty until its last write, which the device makes only when it is waited for."""
        writes = {name: partial(cache.copy_, cache.clone()) for name, cache in source.caches.items()}
        for cache in source.caches.values():
            cache.zero_()
        for at, index in enumerate(announced):
            if index not in announced[at + 1 :]:
                stand_in_device.queue(writes.pop(names[index]))
            source.worker.save_kv_layer(names[index], None, None)
            source.worker._saver.wait()
        copies.extend(source.worker._saver._save.copies)
        for write in writes.values():
            stand_in_device.queue(write)

    source.forward = forward
    ticket, source.forward = prefill(source, 97, "plain"), None
    assert is_right(decoder.decode(97, ticket, source))
    assert bool(copies) == (bool(announced) and least_bytes == 1)


@pytest.mark.parametrize("is_pickled", [False, True], ids=["one-process", "workers"])
@pytest.mark.parametrize("has_a_draft_model", [False, True])
def test_a_ticket_waits_for_its_last_byte(node, monkeypatch, has_a_draft_model, is_pickled):
    source, landed = node(**BUFFERED), []
    worker = source.worker
    finish, ask = worker.wait_for_save, worker.build_connector_worker_meta

    def news():
        told = ask()
        if has_a_draft_model:
            finish()
        return pickle.loads(pickle.dumps(told)) if is_pickled else told

    monkeypatch.setattr(worker, "build_connector_worker_meta", news)
    monkeypatch.setattr(worker, "wait_for_save", (lambda: None) if has_a_draft_model else finish)
    monkeypatch.setattr(saver.Saver, "copy", lambda *_: landed.append(time.sleep(0.3)))
    assert prefill(source, 97, "plain")
    assert landed


@pytest.mark.skipif(RELEASE < (0, 35), reason="vLLM polls from 0.35")
def test_a_server_that_saves_is_not_polled(node):
    """Its news would come between steps, or go out with another step's output."""
    assert not node(**BUFFERED).worker.supports_transfer_polling
    assert node(**GPU).worker.supports_transfer_polling


def test_no_ticket_follows_a_failed_copy(node, monkeypatch):
    source = node(**BUFFERED)
    monkeypatch.setattr(saver.Saver, "copy", lambda *_: 1 / 0)
    with pytest.raises(RuntimeError, match=r"(?s)could not fill the host buffer.*ZeroDivisionError"):
        prefill(source, 97, "plain")


def test_a_reader_with_ucxs_defaults_takes_the_segments(node, monkeypatch):
    def record(*args):
        stock(*args)
        sizes.append(os.environ.get("UCX_TCP_TX_SEG_SIZE"))

    stock, sizes = fixes.speed_up_tcp, []
    monkeypatch.setattr(fixes, "speed_up_tcp", record)
    source, decoder = node(**BUFFERED, block_size=512), node(**STOCK_CPU, block_size=512)
    assert set(sizes) == {"64k"}
    assert source.scheduler.vllm_config.kv_transfer_config.get_from_extra_config("num_threads", 4) == 0
    assert "UCX_TCP_TX_SEG_SIZE" not in os.environ
    assert is_right(hand_off(source, decoder, "plain"), tail=torch.nan)
    monkeypatch.setenv("UCX_TCP_RX_SEG_SIZE", "16k")  # with which UCX would not start
    node(**BUFFERED)
    assert sizes[-1] is None


def test_the_startup_line_counts_shared_memory_once(node, log):
    node(**BUFFERED, **GEMMA, block_size=512)
    size = 3 * BLOCKS * 2 * 512 * 128 * 2 / 2**30
    assert f"It takes {size:.2f} GiB, not pinned." in log.text


def test_a_buffer_that_the_host_cannot_give_stops_the_server(node, monkeypatch):
    monkeypatch.setattr("kvpack.vllm.nixl.host_buffer._in_whole_pages", lambda _: 1 << 50)
    with pytest.raises(ValueError, match=r"cannot allocate a host buffer .* --kv-cache-memory-bytes"):
        node(**BUFFERED)


def test_a_stock_decoder_reads_plain_blocks(node):
    assert is_right(hand_off(node(**BUFFERED, chunk=40), node(**STOCK_CPU), "plain"), tail=torch.nan)


@pytest.mark.parametrize("heads", [1, 2])  # from 0.36 vLLM does not compare the orders of a single head
@pytest.mark.parametrize("decoder", [STOCK_CPU, STOCK_GPU], ids=["cpu", "gpu"])
def test_only_a_decoder_with_kvpack_takes_a_packing_peer(node, log, tmp_path, decoder, heads):
    model = write_model(tmp_path, heads)
    source = node(model, **BUFFERED, kvpack_send_layout=OWN_LAYOUT)
    assert hand_off(source, node(model, **decoder), "plain") is None
    assert "only a server with the same kvpack" in log.text or RELEASE == (0, 31)
    assert is_right(hand_off(source, node(model), "plain"))


def test_a_handshake_that_is_encoded_afresh_is_announced_again(node):
    connector = node(**BUFFERED, kvpack_send_layout="vec").worker
    payload = connector.get_handshake_metadata()
    fields = msgspec.msgpack.decode(payload.agent_metadata_bytes)
    payload.agent_metadata_bytes = msgspec.msgpack.encode({k: v for k, v in fields.items() if k != "kvpack"})
    assert msgspec.msgpack.decode(connector.get_handshake_metadata().agent_metadata_bytes) == fields


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"kvpack_send_layout": "AMX"}, "must be in .'plain',"),
        ({"backend": "ROCM_ATTN"}, "ROCM_ATTN does not hold layers.0.attn as plain rows"),
        ({"connector": "NixlPushConnector"}, "the connector pushes"),
        ({"dims": (72,)}, "value_dim to be a multiple of 16"),
    ],
)
def test_a_layout_that_cannot_be_sent_stops_the_server(node, options, cause):
    with pytest.raises(ValueError, match=cause):
        node(**BUFFERED | {"kvpack_send_layout": "amx"} | options)


def test_without_a_host_buffer_the_setting_warns(node, log):
    assert is_right(hand_off(node(**GPU, kvpack_send_layout="vec"), node(), "plain"))
    assert "kvpack_send_layout has no effect" in log.text
