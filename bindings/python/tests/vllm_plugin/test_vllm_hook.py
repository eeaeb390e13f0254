"""The entry point and the replacement of `CpuPlatform.pack_kv_cache`, in a live vLLM."""

import subprocess
import sys
from importlib.metadata import entry_points

import pytest
import torch
import vllm
from engine import halves, ops, packed_by_vllm, random_bits, require_op, same_bytes
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.platforms.cpu import CpuPlatform
from vllm.v1.attention.backends import cpu_attn

import kvpack
from kvpack.vllm import register
from kvpack.vllm._adapter.layout import find_layout
from kvpack.vllm._fixes import slow_packer
from kvpack.vllm._handoff.report import log_layout_once

STOCK = vars(CpuPlatform)["pack_kv_cache"]
stock_pack = CpuPlatform.pack_kv_cache


@pytest.fixture(autouse=True)
def _stock_vllm(monkeypatch):
    monkeypatch.delenv("KVPACK_VLLM", raising=False)
    monkeypatch.setattr(CpuPlatform, "pack_kv_cache", STOCK)
    monkeypatch.setattr(KVConnectorFactory, "_registry", dict(KVConnectorFactory._registry))
    forget_layouts()
    yield
    forget_layouts()


def forget_layouts():
    for cached in (slow_packer._layout, find_layout, log_layout_once):
        cached.cache_clear()


@pytest.fixture
def op_calls(monkeypatch):
    """How many tokens each call of vLLM's op wrote."""
    calls, op = [], ops.cpu_attn_reshape_and_cache
    monkeypatch.setattr(
        ops, "cpu_attn_reshape_and_cache", lambda *args, **kw: (calls.append(len(args[0])), op(*args, **kw))
    )
    return calls


def hook(cache, indices):
    CpuPlatform.pack_kv_cache(kv_cache=cache, indices=torch.tensor(indices, dtype=torch.long))


def connector(name="NixlConnector"):
    return KVConnectorFactory.get_connector_class_by_name(name)


def test_the_wheel_declares_the_plugin():
    assert register in [entry.load() for entry in entry_points(group="vllm.general_plugins")]


def test_importing_needs_neither_vllm_nor_torch():
    code = "import sys; sys.modules.update(vllm=None, torch=None); import kvpack.vllm"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("dim", [64, 80])
def test_packs_as_vllm_does_after_one_comparison(dtype, dim, op_calls, log):
    layers = random_bits((3, 5, 2, 64, 2 * dim), dtype)
    expected = layers.clone()
    for layer in expected:
        stock_pack(layer, torch.tensor([3, 0, 3]))
    op_calls.clear()

    register()
    for layer in layers:
        hook(layer, [3, 0, 3])
    assert same_bytes(layers, expected)
    assert op_calls == [64]
    (line,) = log.messages
    layout = kvpack.vllm_layout(dtype, block_size=64, key_dim=dim)
    assert line.endswith(f"layout {layout}, backend {kvpack.selected_backend().name}")


def test_packs_fp8(monkeypatch):
    require_op("vec", "fp8_e4m3")
    monkeypatch.setattr(torch.cpu, "_is_amx_tile_supported", lambda: False)
    cache = random_bits((2, 2, 64, 128), torch.uint8)
    expected = packed_by_vllm(cache.to(torch.float16), [1], "vec").to(torch.uint8)
    register()
    hook(cache, [1])
    assert same_bytes(cache, expected)


def test_does_not_guess_the_layout_of_fp8_on_amx(monkeypatch):
    monkeypatch.setattr(torch.cpu, "_is_amx_tile_supported", lambda: True)
    register()
    with pytest.raises(NotImplementedError, match="FP8"):
        hook(torch.zeros(2, 2, 64, 128, dtype=torch.uint8), [1])


@pytest.mark.parametrize(("shape", "indices"), [((4, 16, 576), [1]), ((4, 2, 64, 128), [])])
def test_latent_caches_and_empty_lists_are_left_alone(shape, indices):
    cache = random_bits(shape, torch.bfloat16)
    before = cache.clone()
    register()
    hook(cache, indices)
    assert same_bytes(cache, before)


@pytest.mark.parametrize(("step", "indices", "error"), [(2, [0], ValueError), (1, [0, 4], IndexError)])
def test_bad_input_raises_and_writes_nothing(step, indices, error):
    storage = random_bits((4, 2, 64, 128 * step), torch.bfloat16)
    before = storage.clone()
    register()
    with pytest.raises(error):
        hook(storage[..., ::step], indices)
    assert same_bytes(storage, before)


def test_a_changed_layout_leaves_vllm_in_charge(monkeypatch, log):
    op = ops.cpu_attn_reshape_and_cache
    monkeypatch.setattr(ops, "cpu_attn_reshape_and_cache", lambda key, value, *rest: op(value, key, *rest))
    cache = random_bits((4, 2, 64, 128), torch.bfloat16)
    expected = cache.clone()
    stock_pack(expected, torch.tensor([1, 2]))
    register()
    hook(cache, [1])
    hook(cache, [2])
    assert same_bytes(cache, expected)
    (warning,) = log.messages
    assert "a layout that kvpack does not know" in warning


def test_a_changed_choice_of_isa_leaves_vllm_in_charge(monkeypatch, log):
    calls = []

    class Platform:
        @classmethod
        def pack_kv_cache(cls, kv_cache, indices):
            calls.append(indices)

    monkeypatch.delattr(cpu_attn, "_get_attn_isa")
    slow_packer.install(Platform)
    Platform.pack_kv_cache(kv_cache=torch.zeros(1, 1, 64, 128), indices=[0])
    assert calls == [[0]]
    assert "leaves packing to vLLM" in log.text


def test_an_unknown_signature_leaves_vllm_in_charge(monkeypatch, log):
    changed = classmethod(lambda cls, kv_cache, indices, scales: None)
    monkeypatch.setattr(CpuPlatform, "pack_kv_cache", changed)
    register()
    assert vars(CpuPlatform)["pack_kv_cache"] is changed
    assert "unknown signature pack_kv_cache('kv_cache', 'indices', 'scales')" in log.text


def test_the_signature_of_0_20():
    class Platform:
        @classmethod
        def pack_kv_cache(cls, key, value, key_cache, value_cache, block_ids, indices):
            raise AssertionError("left to vLLM")

    cache, blocks = random_bits((2, 5, 3, 64, 64), torch.bfloat16), [4, 1, 4]
    isa = cpu_attn._get_attn_isa(cache.dtype, 64, 64)
    expected = cache.clone()
    expected[:, blocks] = torch.stack(halves(packed_by_vllm(torch.cat([*cache], 3), [1, 4], isa)))[:, blocks]

    slow_packer.install(Platform)
    key, value = cache[:, blocks]
    Platform.pack_kv_cache(
        key=key,
        value=value,
        key_cache=cache[0],
        value_cache=cache[1],
        block_ids=blocks,
        indices=torch.tensor(blocks),
    )
    assert same_bytes(cache, expected)


def test_registering_twice_changes_nothing_more():
    stock = connector()
    register()
    once = vars(CpuPlatform)["pack_kv_cache"]
    extended = connector()
    register()
    assert vars(CpuPlatform)["pack_kv_cache"] is once is not STOCK
    assert connector() is extended is not stock
    assert issubclass(extended, stock)
    assert connector(connector().__name__) is connector()


@pytest.mark.parametrize("setting", ["off", "0"])
def test_can_be_turned_off(monkeypatch, setting):
    monkeypatch.setenv("KVPACK_VLLM", setting)
    stock = connector()
    register()
    assert vars(CpuPlatform)["pack_kv_cache"] is STOCK
    assert connector() is stock


def test_a_misspelt_setting_is_an_error(monkeypatch):
    monkeypatch.setenv("KVPACK_VLLM", "of")
    with pytest.raises(ValueError, match="KVPACK_VLLM is 'of'"):
        register()


def test_an_untested_release_keeps_the_hook(monkeypatch):
    monkeypatch.setattr(vllm, "__version__", "0.99.0")
    register()
    assert vars(CpuPlatform)["pack_kv_cache"] is not STOCK


@pytest.mark.parametrize("kv_cache_dtype", ["auto", "fp8_e4m3", "fp8_e5m2"])
@pytest.mark.parametrize("isa", ["vec", "amx"])
def test_the_comparison_finds_each_x86_layout(isa, kv_cache_dtype):
    require_op(isa, kv_cache_dtype)
    assert find_layout(isa, torch.bfloat16, kv_cache_dtype, 64, 128) == isa
