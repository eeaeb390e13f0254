"""Each server measures how it holds each layer, whatever its backend is called."""

import pytest
import stand_in_device
import torch
from caches import Full, Window
from engine import packed_by_vllm, require_op, same_bytes
from hand_offs import BUFFERED, GPU, hand_off, is_plain, is_right, plain_blocks
from layers import FP8, in_order, quantised
from nodes import write_model
from weights import checkpoint


def format_of(node, rank=0):
    return node.workers[rank]._announcement.layers["layers.0.attn"]


@pytest.mark.parametrize("layout", ["plain", "rocm"])
def test_a_backends_name_says_nothing(node, layout):
    """ROCm's AITER calls itself FLASH_ATTN, and a plugin's backend CUSTOM."""
    for backend in ("FLASH_ATTN", "CUSTOM"):
        assert is_right(hand_off(node(backend=backend, layout=layout), node(), layout))


@pytest.mark.parametrize("stated", [[], ["FLASH_ATTN"]])
def test_a_layout_that_kvpack_does_not_know_is_refused_whatever_is_stated(node, log, stated):
    source = node(**GPU, layout="shuffled", kvpack_plain_backends=stated)
    assert hand_off(source, node(kvpack_plain_backends=stated), "shuffled") is None
    assert "its backend FLASH_ATTN writes a layout that kvpack does not know" in log.text


def test_a_cpu_whose_layout_is_unknown_does_not_start(node):
    with pytest.raises(ValueError, match=r"the layout in which CPU_ATTN holds \S+ is unknown"):
        node(layout="shuffled")


def test_a_backend_that_cannot_be_measured_is_refused_unless_either_server_states_it(node, log):
    stated, source = {"kvpack_plain_backends": ["HPC_ATTN"]}, node(backend="HPC_ATTN")
    assert hand_off(source, node(), "plain") is None
    assert "its backend HPC_ATTN cannot be measured" in log.text
    assert is_right(hand_off(source, node(**stated), "plain"))
    assert is_right(hand_off(node(backend="HPC_ATTN", **stated), node(), "plain"))


def test_measuring_leaves_the_cache_as_it_was(node):
    assert all(cache.view(torch.uint8).eq(255).all() for cache in node().caches.values())


@pytest.mark.parametrize("kv_cache_dtype", ["auto", "fp8", "fp8_e5m2"])
@pytest.mark.parametrize("isa", ["vec", "amx"])
def test_each_layout_of_vllms_x86_op_is_found(node, monkeypatch, isa, kv_cache_dtype):
    require_op(isa, {"fp8": "fp8_e4m3"}.get(kv_cache_dtype, kv_cache_dtype))
    monkeypatch.setattr("caches.cpu_attn._get_attn_isa", lambda *_: isa)
    found = format_of(node(kv_cache_dtype=kv_cache_dtype, scales=(0.3,)))
    assert found.layout.removesuffix("-fp8") == isa
    assert getattr(torch, found.dtype) == FP8.get(kv_cache_dtype, torch.bfloat16)


def test_a_layer_of_another_dtype_is_refused(node, log):
    source = node(**GPU, groups=[Full(), Window(kv_cache_dtype="fp8")], order="BLHNC")
    decoder = node(groups=[Full(), Window()])
    assert decoder.decode(97, source.prefill(97, lambda *_: None), source) is None
    assert "they hold float8_e4m3fn, not bfloat16" in log.text


# vLLM's own fp8 op needs AVX-512, so the decoders below write its layout themselves.
FP8_GPU, FP8_CPU = GPU | {"kv_cache_dtype": "fp8"}, {"kv_cache_dtype": "fp8", "layout": "vec"}


def test_rocms_fp8_is_told_from_cudas(node, log):
    source = node(**GPU, kv_cache_dtype="fnuz", scales=(2.0,))
    assert node(**FP8_CPU).decode(97, source.prefill(97, lambda *_: None), source) is None
    assert "they hold float8_e4m3fnuz, not float8_e4m3fn. To fix it, use a 16-bit cache" in log.text


def test_rocms_fp8_is_noticed_even_if_its_layer_names_half_its_scale(node, monkeypatch):
    monkeypatch.setattr("layers.quantised", lambda rows, scale, dtype: quantised(rows, 2 * scale, dtype))
    assert format_of(node(**GPU, kv_cache_dtype="fnuz")).layout == "unknown"


@pytest.mark.parametrize("scales", [(1e-4,), (0.3, 0.294), (100.0, 1.0)])
def test_a_gpu_uses_each_heads_scale_and_vllms_cpu_op_their_largest(node, scales):
    require_op("vec", "fp8_e4m3")
    by_head = torch.tensor(scales).expand(2)
    for options, expected in [(GPU, by_head), ({}, by_head.max().expand(2))]:
        found = format_of(node(**options, kv_cache_dtype="fp8", scales=scales, dtype="float16"))
        assert found.scales == (tuple(expected.tolist()), tuple((2 * expected).tolist()))


def codes(blocks, scales):
    """Of [blocks, heads, tokens, row], whose values have twice the keys' scales."""
    scales = torch.tensor(scales).expand(2)
    halves = zip(blocks.transpose(1, 2).chunk(2, dim=3), (scales, 2 * scales), strict=True)
    rows = torch.cat([quantised(half, scale, FP8["fp8"]) for half, scale in halves], dim=3)
    return rows.transpose(1, 2).contiguous()


@pytest.mark.parametrize(
    ("theirs", "ours", "peer", "own"),
    [
        ((1.0,), (1.0,), {}, {}),
        ((1.0,), (0.25,), {}, {}),
        ((0.25,), (1.0,), {"block_size": 32}, {}),
        ((0.125, 0.5), (0.5,), {}, {}),
        ((0.125, 0.5), (0.5,), {"ranks": 2}, {}),
        ((0.125, 0.5), (0.5,), {}, {"ranks": 2}),
        ((0.125, 0.5), (0.5,), BUFFERED | {"ranks": 2}, {}),
        ((0.125, 0.5), (0.25, 1.0), BUFFERED, {"ranks": 2}),
        ((0.125, 0.5), (0.5,), BUFFERED | {"kvpack_send_layout": "vec", "kvpack_same_host": False}, {}),
    ],
    ids=str,
)
def test_unlike_scales_are_converted(node, log, theirs, ours, peer, own):
    def rows(cache, count):
        return plain_blocks(cache.new_empty(cache.shape, dtype=torch.float32), count, 97, 0)

    def write(cache, ids, _):
        cache[ids] = codes(rows(cache, len(ids)), theirs)

    def with_scale(scales):
        return checkpoint(**{"layers.0.attn.k_scale": torch.tensor(scales)})

    with stand_in_device.installed():
        source = node(**FP8_GPU | peer, scales=theirs, weights=with_scale(theirs))
        decoder = node(**FP8_CPU | own, scales=ours, weights=with_scale(ours))
        layers = decoder.decode(97, source.prefill(97, write), source)
    assert ("rescaled" in log.text) == (theirs != ours)
    for layer in layers:
        sent, scale = codes(rows(layer, 2), theirs), torch.tensor(theirs).view(-1, 1, 1)
        values = sent.view(FP8["fp8"]).float() * torch.cat([scale.expand(-1, 1, 64) * n for n in (1, 2)], 2)
        expected = packed_by_vllm(codes(values, ours).half(), [0, 1], "vec").to(torch.uint8)
        assert same_bytes(layer, expected)


def test_a_cpus_scales_are_converted_on_the_way_to_a_gpu(node):
    def write(cache, ids, _):
        cache[ids] = in_order(torch.ones(len(ids), *cache.shape[1:]).to(FP8["fp8"]).view(torch.uint8), "vec")

    source = node(**FP8_CPU)
    for layer in node(**FP8_GPU, scales=(0.25, 0.5)).decode(128, source.prefill(128, write), source):
        assert [layer[:, head].view(FP8["fp8"]).float().unique().tolist() for head in (0, 1)] == [[4], [2]]


@pytest.mark.parametrize("backend", ["FLASH_ATTN", "TRITON_ATTN"])
def test_gpus_with_unlike_scales_are_refused(node, log, backend):
    source = node(backend=backend, kv_cache_dtype="fp8", scales=(0.25,))
    assert node(**FP8_GPU).decode(97, source.prefill(97, lambda *_: None), source) is None
    assert "between GPUs nothing is converted" in log.text


def test_an_update_that_changes_a_scale_is_refused(node, log):
    source, decoder = node(**FP8_GPU), node(**FP8_CPU, prefix_caching=False)
    assert decoder.decode(97, source.prefill(97, lambda *_: None), source)
    decoder.layers.modules["layers.1.attn"].set_scales((0.5,))
    decoder.model.load_weights(checkpoint().items())
    assert decoder.decode(97, source.prefill(97, lambda *_: None), source) is None
    assert "a weight update has changed fp8 scales" in log.text


@pytest.fixture
def latent(node, tmp_path):
    model = write_model(tmp_path, heads=1)
    return lambda backend, **options: node(model, backend=backend, **options)


@pytest.mark.parametrize("block_size", [16, 64])
def test_latent_rows_arrive_as_they_are_with_a_zeroed_tail(latent, block_size):
    source, decoder = latent("FLASHMLA", block_size=block_size), latent("CPU_MLA")
    for num_tokens in (97, 200):
        assert is_plain(hand_off(source, decoder, "plain", num_tokens), num_tokens)


@pytest.mark.parametrize(
    ("peer", "cause"),
    [
        ({"dtype": "float16"}, "they hold float16, not bfloat16"),
        ({"kv_cache_dtype": "fnuz"}, "they hold float8_e4m3fnuz"),
        ({"layout": "shuffled"}, "a layout that kvpack does not know"),
    ],
)
def test_a_latent_cache_is_measured_too(latent, log, peer, cause):
    source = latent("FLASHMLA", **peer)
    assert latent("CPU_MLA").decode(97, source.prefill(97, lambda *_: None), source) is None
    assert cause in log.text
