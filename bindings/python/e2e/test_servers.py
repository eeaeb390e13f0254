"""Real prefill and decode servers. Scenarios that share servers are next to each other."""

import math
import os
import re
from dataclasses import replace

import pytest
import torch
from client import answer_of, ask, ask_at_once, decode, hand_off, prefill, prompt, push
from fleet import Spec
from oracle import (
    CONCURRENT,
    PROMPT,
    SHARING_A_PREFIX,
    WORDS,
    buffered_prefill,
    cpu_prefill,
    decoder,
    gpu_prefill,
)

GPU, CPU = gpu_prefill("bf16"), cpu_prefill("bf16")
STOCK, KVPACK = decoder("bf16", "off"), decoder("bf16")
TWO_CORES = tuple(sorted(os.sched_getaffinity(0))[:2])
# The sums of vLLM's attention do not depend on the block size, and those of kvpack's do.
LARGE_BLOCKS = decoder("bf16", block_size=128, attention="off")
BOUND = decoder("bf16", cores=TWO_CORES)
OTHER_LAYOUT = "vec" if torch.cpu._is_amx_tile_supported() else "amx"
OTHER_CPU = Spec("prefill", "bf16", kvpack="on", emulate=OTHER_LAYOUT, block_size=32)


def is_garbage(reply):
    return reply.ok and "pineapple" not in reply.json()["choices"][0]["text"]


def assert_refused(reply, server, reason):
    assert reply.status_code == 500, reply.text
    assert re.search(f"kvpack refuses KV blocks from 127.0.0.1:\\d+: {reason}", server.log)


def check_hand_off(fleet, oracle, dtype):
    """Garbage with packing off; with kvpack, the oracle's text and logprobs from one call for all layers."""
    expected = oracle(dtype).answer
    gpu, stock, server = fleet(gpu_prefill(dtype), decoder(dtype, "off"), decoder(dtype))
    with stock.switched_on("packing-off"):
        unpacked = hand_off(gpu, stock, PROMPT)
    with server.witnessed("calls") as calls:
        packed = ask(gpu, server, PROMPT)
    print(f"\n{dtype} oracle:      {expected.text!r}")
    print(f"{dtype} packing off: {answer_of(unpacked).text!r}")
    print(f"{dtype} kvpack:      {packed.text!r}")

    assert is_garbage(unpacked)
    assert packed == expected
    assert [(call["function"], call["num_tokens"]) for call in calls] == [("convert", len(PROMPT))]
    assert len(re.findall(r"kvpack \S+ packs KV caches: layout \S+, backend \S+", server.log)) == 1
    assert not re.search(r"kvpack \S+ packs", stock.log)
    assert len(re.findall(r"kvpack \S+ is loaded: mode on", server.log)) == 1
    assert (
        server.metric("kvpack_converted_requests_total")
        == server.metric("kvpack_conversion_seconds_count")
        > 0
    )


def check_prefix_cache_hit(source, server, expected):
    salt = str(source.spec)
    with server.witnessed("calls") as calls:
        assert [ask(source, server, each, salt) for each in SHARING_A_PREFIX] == expected
    assert calls[-1]["num_tokens"] == len(SHARING_A_PREFIX[1]) - 128


def test_bf16(fleet, oracle):
    check_hand_off(fleet, oracle, "bf16")


def test_mixed_fleet(fleet, oracle):
    expected = oracle("bf16").answer
    gpu, cpu, stock, server = fleet(GPU, CPU, STOCK, KVPACK)
    assert [ask(source, server, PROMPT) for source in (gpu, cpu, gpu)] == [expected] * 3

    assert ask(gpu, stock, PROMPT) == expected
    assert hand_off(cpu, stock, PROMPT).status_code == 500
    assert "only a server with the same kvpack can take these blocks" in stock.log


def test_stale_nan_in_the_tail(fleet, oracle):
    """With vLLM's attention, since kvpack's never reads the tail."""
    expected = oracle("bf16", "off").answer
    gpu, stock, server = fleet(GPU, *(decoder("bf16", mode, attention="off") for mode in ("off", "on")))
    with gpu.switched_on("stale-nan"):
        assert ask(gpu, server, PROMPT) == expected
        # Without logprobs, since JSON cannot hold NaN.
        assert is_garbage(decode(stock, PROMPT, prefill(gpu, PROMPT), logprobs=None))
    fleet.stop(stock.spec)  # its cache now holds NaN


def test_prefix_cache_hit(fleet, oracle):
    expected = oracle("bf16").sharing_a_prefix
    check_prefix_cache_hit(*fleet(GPU, KVPACK), expected)


def test_concurrent_requests(fleet, oracle):
    expected = oracle("bf16").concurrent
    gpu, cpu, server = fleet(GPU, CPU, KVPACK)
    answers = ask_at_once([gpu, cpu, gpu, gpu], server, CONCURRENT)
    for word, answer, alone in zip(WORDS, answers, expected, strict=True):
        # Batching may change the order of sums, and so a later, closer choice of token.
        assert answer.text.startswith(word)
        assert math.isclose(answer.logprobs[0], alone.logprobs[0], abs_tol=0.05)


def test_what_a_short_transfer_lacks_is_computed(fleet):
    gpu, server = fleet(GPU, KVPACK)
    ticket, loaded = prefill(gpu, PROMPT[:60]), server.metric("external_prefix_cache_hits_total")
    del ticket["remote_num_tokens"]  # as some routers do
    assert answer_of(decode(server, PROMPT, ticket)).text.startswith("pineapple")
    server.wait_for_metric(loaded + 60, "external_prefix_cache_hits_total")


@pytest.mark.parametrize("sends", ["plain", "vec", "amx"])
def test_host_buffer(fleet, oracle, sends):
    expected = oracle("bf16")
    source, server, stock = fleet(buffered_prefill(sends), KVPACK, STOCK)
    assert ask(source, server, PROMPT) == expected.answer
    check_prefix_cache_hit(source, server, expected.sharing_a_prefix)
    assert len(re.findall(f"kvpack \\S+ fills the host buffer: layout {sends}, staged", source.log)) == 1
    assert f"{sends} of 64 tokens to" in server.log
    if sends == "plain":
        # Decoding compiles with torch, beside the stand-in's patches.
        assert answer_of(decode(source, PROMPT, None)).text.startswith("pineapple")
        assert ask(source, stock, PROMPT) == expected.answer
    else:
        assert hand_off(source, stock, PROMPT).status_code == 500
        assert "expects same kv_cache_layout" in stock.log
    fleet.stop(source.spec)


def test_pushed_transfers(fleet, oracle):
    expected, pushes = oracle("bf16").answer, {"connector": "NixlPushConnector"}
    source, server = fleet(replace(GPU, **pushes), replace(KVPACK, **pushes))
    with source.switched_on("stale-nan"):
        assert push(source, server, PROMPT) == expected
        assert push(source, server, PROMPT, at_once=True) == expected
        # An abandoned prefill, and then a request with its id.
        prefill(source, prompt(97, "tomato"), name="reused")
        assert push(source, server, PROMPT, name="reused") == expected
    server.wait_for_metric(3, "kvpack_peer_requests_total", way="nixl_push")
    fleet.stop(source.spec, server.spec)


def test_other_packed_layout(fleet, oracle):
    expected = oracle("bf16").answer
    source, server = fleet(OTHER_CPU, KVPACK)
    assert ask(source, server, PROMPT) == expected
    assert re.search(f"{OTHER_LAYOUT} of 32 tokens to (?!{OTHER_LAYOUT})\\w+ of 64", server.log)


@pytest.mark.parametrize("source", [CPU, GPU], ids=["cpu", "gpu"])
def test_smaller_peer_blocks(fleet, oracle, source):
    expected = oracle("bf16", "off").sharing_a_prefix
    check_prefix_cache_hit(*fleet(source, LARGE_BLOCKS), expected)


def test_larger_peer_blocks_are_refused(fleet):
    source, server = fleet(LARGE_BLOCKS, KVPACK)
    assert_refused(hand_off(source, server, PROMPT), server, "they hold 128 tokens")


@pytest.mark.skipif(len(TWO_CORES) < 2, reason="needs two cores")
def test_work_lands_on_two_cores(fleet):
    fleet.stop(LARGE_BLOCKS, OTHER_CPU)
    gpu, server = fleet(GPU, BOUND)
    long = prompt(512)
    with server.witnessed("calls") as calls:
        for _ in range(8):
            assert decode(server, long, prefill(gpu, long, salt="long"), max_tokens=1).ok
    caller, others = (sum(call[key] for call in calls) for key in ("caller_ns", "other_cores_ns"))
    print(f"\nshare of kvpack's CPU time on other cores than the caller's: {others / (caller + others):.0%}")

    assert [call["caller_cores"] for call in calls] == [[TWO_CORES[0]]] * 8
    assert others > caller / 10  # a thread that is only woken takes far less
    fleet.stop(BOUND)


def test_tensor_parallel_decoder(fleet, oracle):
    """Each of three ranks takes one of the peer's three KV heads."""
    expected = oracle("bf16").answer
    fleet.stop(CPU)
    gpu, server = fleet(GPU, decoder("bf16", ranks=3))
    with server.witnessed("calls") as calls:
        answer = ask(gpu, server, PROMPT)
    assert len(calls) == server.metric("kvpack_conversion_seconds_count") == 3
    assert server.metric("kvpack_converted_requests_total") == 1
    # The ranks sum in another order than the oracle does.
    assert answer.text.startswith("pineapple")
    assert math.isclose(answer.logprobs[0], expected.logprobs[0], abs_tol=0.05)
    fleet.stop(server.spec, GPU)


def test_other_dtype_is_refused(fleet):
    source, server = fleet(gpu_prefill("fp16"), KVPACK)
    for _ in range(3):
        assert_refused(hand_off(source, server, PROMPT), server, "they hold float16, not bfloat16")
    assert server.log.count("they hold float16") == 1
    assert server.metric("kvpack_refused_requests_total", reason="dtype") == 3
    fleet.stop(KVPACK)


def test_other_dtype_is_rounded_on_request(fleet, oracle):
    expected = oracle("bf16").answer
    source, server = fleet(
        gpu_prefill("fp16"), decoder("bf16", "strict", settings=(("kvpack_convert_dtype", True),))
    )
    server.wait_until(lambda: server.metric("kvpack_info", mode="strict") == 1)
    answer = ask(source, server, PROMPT)
    assert answer.text.startswith("pineapple")
    assert math.isclose(answer.logprobs[0], expected.logprobs[0], abs_tol=0.05)
    fleet.stop(server.spec)


def test_fp16(fleet, oracle):
    check_hand_off(fleet, oracle, "fp16")


def test_fp8(fleet, oracle):
    check_hand_off(fleet, oracle, "fp8")
