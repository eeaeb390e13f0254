"""What a hand-off is, without vLLM. The expected bytes follow the layout's formula."""

import subprocess
import sys
from dataclasses import replace

import pytest
import torch

import kvpack
from kvpack.vllm._handoff.admission import Admission, obstacle
from kvpack.vllm._handoff.pairing import Load, Pairing
from kvpack.vllm._handoff.receiver import Receiver
from kvpack.vllm._handoff.report import Report
from kvpack.vllm._handoff.settings import Settings
from kvpack.vllm._handoff.sides import Form, Group, Refusal, Server, Side

BF16, FP16 = ("torch.bfloat16", "auto"), ("torch.float16", "auto")
GPU = Side("gpu:1", "gpu", "FLASH_ATTN", block_size=16, blocks_per_id=frozenset([1]), dtypes=BF16)
CPU = replace(GPU, address="cpu:1", engine_id="cpu", backend="CPU_ATTN", block_size=64)


def server(mode="on", layout="vec"):
    return Server(
        backend="CPU_ATTN",
        block_size=64,
        blocks_per_id=frozenset([1]),
        is_cpu=True,
        dtypes=BF16,
        layers={"a": Form("bfloat16", layout)},
        backends={"a": "CPU_ATTN"},
        settings=Settings(mode, {"enforce_handshake_compat": False}),
        caches={"a": torch.full((4, 1, 64, 64), torch.nan, dtype=torch.bfloat16)},
        groups=[Group(0, {"a": None}, 64)],
        caches_prefixes=False,
    )


def admit(receiver, peer):
    receiver.admit(peer.engine_id, lambda: peer, shake_hands=lambda: None)
    return receiver.peers.get(peer.engine_id)


def test_it_imports_no_vllm():
    code = """
import importlib, pkgutil, sys
sys.modules["vllm"] = None
from kvpack.vllm import _handoff
modules = pkgutil.iter_modules(_handoff.__path__, f"{_handoff.__name__}.")
assert [importlib.import_module(each.name) for each in modules]
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_load_is_paired_converted_and_counted():
    own, rows = server(), torch.randn(80, 64).bfloat16()
    receiver = Receiver(own, Report(), converts=True)
    receiver.loads["r"] = Load("gpu", 70, 70, [2], [[3, 1]], [[9, 8, 7, 6, 5]], 70)
    assert receiver.pair("r", admit(receiver, GPU)) == ([[9, 8, 7, 6, 5]], 70)
    cache = own.caches["a"]
    cache[3, 0], cache[1, 0, :16] = rows[:64], rows[64:]
    assert receiver.finish("r", has_arrived=True)

    rows = torch.cat([rows[:70], torch.zeros(58, 64).bfloat16()]).view(2, 64, 64)
    expected = torch.cat([rows[..., :32].transpose(1, 2).flatten(1), rows[..., 32:].flatten(1)], dim=1)
    assert cache[[3, 1]].flatten(1).equal(expected)
    assert cache[[0, 2]].isnan().all()
    assert list(receiver.report.events)[:2] == [("converted_requests", 1), ("converted_bytes", 2 * 8192)]
    assert receiver.loads == {}


@pytest.mark.parametrize(
    ("peer_blocks", "peer_tokens", "reason"),
    [([[9, 8]], 30, "length"), ([[9], [8]], 70, "layout"), ([None], 70, "error"), ([[9] * 5], "70", "error")],
)
def test_a_load_that_cannot_be_paired_is_counted_and_leaves_zeros(peer_blocks, peer_tokens, reason):
    receiver = Receiver(server(), Report(), converts=True)
    receiver.loads["r"] = Load("gpu", 70, 70, [2], [[3, 1]], peer_blocks, peer_tokens)
    assert receiver.pair("r", admit(receiver, GPU)) is None
    assert not receiver.finish("r", has_arrived=False)
    assert list(receiver.report.events) == [("refused_requests", 1, reason)]
    assert not receiver.own.caches["a"][[3, 1]].any()


def test_after_a_prefix_cache_hit_only_the_rest_is_read():
    load = Load("gpu", 100, 100, [2], [[3]], [[4, 2]], 100)
    counts_in_fours = replace(GPU, blocks_per_id=frozenset([4]))
    assert Pairing(server(), counts_in_fours).peer_blocks(load) == ([[8, 9, 10]], 100)


@pytest.mark.parametrize(
    ("peer", "cause"),
    [
        (replace(GPU, dtypes=FP16), "they hold float16, not bfloat16"),
        (replace(GPU, backend="ROCM_ATTN", tensor_ranks=2), "cannot divide the pages of ROCM_ATTN"),
        (replace(GPU, context_ranks=2), "tokens are spread over ranks"),
        (replace(GPU, block_size=128), "they hold 128 tokens"),
        (replace(GPU, blocks_per_id=frozenset([1, 4])), "cut the blocks of one group in two"),
        (replace(GPU, group_of={"a": 1}), "its layers are in other cache groups"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals(peer, cause):
    with pytest.raises(Refusal, match=cause):
        admit(Receiver(replace(server(), group_of={"a": 0}), Report(), converts=True), peer)


@pytest.mark.parametrize(("first", "second"), [(GPU, CPU), (CPU, GPU)])
def test_a_backends_name_is_enough_to_refuse_a_mixed_fleet(first, second):
    bare = {"block_size": 0, "blocks_per_id": frozenset()}
    own = replace(server(), **bare, groups=[])
    assert obstacle(own) == "it cannot tell how blocks are counted"
    receiver = Receiver(own, Report(), converts=False)
    admit(receiver, replace(first, **bare))
    with pytest.raises(Refusal, match="a second time"):
        admit(receiver, replace(second, **bare))


def test_a_stock_cpus_blocks_of_16_are_never_amx():
    admission = Admission(server("strict", layout="amx"), replace(CPU, block_size=16), converts=True)
    assert admission.arriving == {"a": Form("bfloat16", "vec")}


def test_a_stock_cpus_bf16_layout_is_in_doubt():
    own = server(layout=kvpack.vllm_layout("bf16", block_size=64, key_dim=32))
    assert list(Admission(own, CPU, converts=True).doubts) == ["layout"]
