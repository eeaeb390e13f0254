"""Handing a request from one node to another, and the bytes that must arrive."""

import functools
import pickle

import msgspec
import prometheus_client
import torch
from caches import HEADS, Full, State, Window, convolution_after, matrices_after, transposed
from engine import packed_by_vllm, same_bytes
from layers import in_order
from vllm.v1.attention.backends.cpu_attn import _get_attn_isa

import kvpack

GPU = {"backend": "FLASH_ATTN"}
BUFFERED = GPU | {"host_buffer": True}
THROUGH_NIXL = {"kvpack_same_host": False}
# With vLLM's own check off, as it must be for it to take another kind of device.
STOCK_CPU = {"kvpack": "off", "enforce_handshake_compat": False}
STOCK_GPU = GPU | STOCK_CPU
GEMMA = {"groups": [Window(), Window(), Full()]}
GDN_STATE = State(backend="GDN_ATTN", layer="QwenGatedDeltaNetAttention")
MAMBA, GDN = ({"groups": [state, Full()], "prefix_caching": False} for state in (State(), GDN_STATE))
OTHER_LAYOUT = "vec" if torch.cpu._is_amx_tile_supported() else "amx"


@functools.cache
def rows(row):
    """Every prompt's keys and values, as [tokens, heads, row]."""
    return torch.randn(1024, HEADS, row)


def plain_blocks(cache, count, num_tokens, tail, computed_in=None):
    _, heads, block_size, row = cache.shape
    tokens = rows(row)[: count * block_size, :heads].to(computed_in or cache.dtype).to(cache.dtype, copy=True)
    tokens[num_tokens:] = tail
    return tokens.view(count, block_size, heads, row).transpose(1, 2).contiguous()


def native(blocks):
    isa = _get_attn_isa(blocks.dtype, blocks.shape[2], blocks.shape[3] // 2)
    return packed_by_vllm(blocks, list(range(len(blocks))), isa)


def prefill(source, num_tokens, layout, **fields):
    def write(cache, ids, computed):
        blocks = plain_blocks(cache, len(ids), computed, tail=torch.nan)
        cache[ids] = native(blocks) if layout == "native" else in_order(blocks, layout)

    return source.prefill(num_tokens, write, **fields)


def hand_off(source, decoder, layout, num_tokens=97):
    return decoder.decode(num_tokens, prefill(source, num_tokens, layout), source)


def without_count(ticket):
    """As some routers pass it on."""
    return {key: value for key, value in ticket.items() if key != "remote_num_tokens"}


def window_is_right(layers, num_tokens, first_token):
    """Exact from `first_token` on, with a zeroed tail, and without NaN anywhere in that token's block."""
    assert layers, "the request failed"
    for layer in layers:
        _, _, block_size, row = layer.shape
        layout = kvpack.vllm_layout(layer.dtype, block_size=block_size, key_dim=row // 2)
        found, expected = layer.clone(), native(plain_blocks(layer, len(layer), num_tokens, 0))
        kvpack.unpack([found, expected], range(len(layer)), layout=layout)
        found, expected = (blocks.transpose(1, 2).flatten(0, 1) for blocks in (found, expected))
        start = max(0, first_token)
        if not (
            found[start:].equal(expected[start:]) and found[start - start % block_size :].isfinite().all()
        ):
            return False
    return True


def is_right(layers, num_tokens=97, tail=0, computed_in=None):
    assert layers, "the request failed"
    expected = (native(plain_blocks(each, len(each), num_tokens, tail, computed_in)) for each in layers)
    return all(map(same_bytes, layers, expected))


def is_plain(layers, num_tokens=97, tail=0):
    assert layers, "the request failed"
    return all(same_bytes(each, plain_blocks(each, len(each), num_tokens, tail)) for each in layers)


def hybrid_is_right(decoder, layers, num_tokens, is_transposed=False, rows_are_right=is_right):
    """Three layers of state and three of attention. The decoder computes the last token itself."""
    assert layers, "the request failed"
    loaded, expected = num_tokens - 1, matrices_after(num_tokens - 1)
    return rows_are_right([layer[: -(-loaded // layer.shape[2])] for layer in layers[3:]], loaded) and all(
        (convolution == convolution_after(loaded)[:, None]).all()
        and matrices.equal(transposed(expected) if is_transposed else expected)
        for convolution, matrices in map(decoder.layers.read_states, layers[:3])
    )


def metrics(node):
    """The node's statistics so far, as Prometheus would show them without the engine's own labels."""
    registry, connector = prometheus_client.CollectorRegistry(), type(node.worker)
    kinds = (prometheus_client.Counter, prometheus_client.Gauge, prometheus_client.Histogram)
    kinds = {kind: functools.partial(kind, registry=registry) for kind in kinds}
    exporter = connector.build_prom_metrics(node.scheduler.vllm_config, kinds, ["engine"], {0: ["0"]})
    total = connector.build_kv_connector_stats()
    for stats in node.stats:
        data = msgspec.msgpack.decode(msgspec.msgpack.encode(pickle.loads(pickle.dumps(stats)).to_dict()))
        total = total.aggregate(connector.build_kv_connector_stats(data))
    exporter.observe(total.to_dict())
    return {
        " ".join([sample.name.removeprefix("vllm:"), *list(sample.labels.values())[1:]]): sample.value
        for family in registry.collect()
        for sample in family.samples
    }


def unused(decoder):
    prefix = "kvpack_unused_tickets_total "
    counts = metrics(decoder).items()
    return {name.removeprefix(prefix): n for name, n in counts if name.startswith(prefix) and n}
