"""A frontend, prefill workers and a strict CPU decode worker under Dynamo, started by the launch script."""

import contextlib
import re
from dataclasses import replace

import numpy as np
import pytest
from client import answer_of
from dynamo_fleet import Deployment
from fleet import through_nixl
from oracle import PROMPT, SHARING_A_PREFIX, cpu_prefill, decoder, gpu_prefill

import kvpack

NEAR = replace(gpu_prefill("bf16"), kvpack="strict", sends="plain")
GPU = through_nixl(NEAR)
CPU = replace(cpu_prefill("bf16"), kvpack="strict")


@pytest.fixture(scope="module")
def expected(fleet, oracle):
    answers = oracle("bf16")
    fleet.close()
    return answers


@pytest.fixture(scope="module")
def dynamo(expected, tmp_path_factory):
    with contextlib.closing(Deployment(tmp_path_factory.mktemp)) as deployment:
        yield deployment


@pytest.fixture(scope="module")
def server(dynamo):
    return dynamo.start(decoder("bf16", "strict"))[0]


@pytest.fixture
def prefill(dynamo, server):
    """Starts a prefill worker for one scenario, and waits until the decoder has had a request of its."""
    started = []

    def start(spec, **options):
        started.extend(dynamo.start(spec, **options))
        met = f"from 127.0.0.1:{started[-1].side_channel}:"
        before = server.log.count(met)
        server.wait_until(lambda: [dynamo.post(PROMPT)] and server.log.count(met) > before, seconds=120)
        return started[-1]

    yield start
    dynamo.stop(*started)


def assert_answers(reply, expected):
    answer = answer_of(reply)
    assert answer.text == expected.text
    assert np.array_equal(np.float32(answer.logprobs), np.float32(expected.logprobs))  # as Dynamo holds them


def tokens_converted(calls):
    return [call["num_tokens"] for call in calls]


def test_plain_prefill_and_a_prefix_cache_hit(dynamo, server, prefill, expected):
    gpu = prefill(GPU)
    with server.witnessed("calls") as calls:
        assert_answers(dynamo.post(PROMPT), expected.answer)
        for prompt, answer in zip(SHARING_A_PREFIX, expected.sharing_a_prefix, strict=True):
            assert_answers(dynamo.post(prompt, salt="shared"), answer)
    assert tokens_converted(calls) == [len(PROMPT), len(SHARING_A_PREFIX[0]), len(SHARING_A_PREFIX[1]) - 128]

    for worker, layout in [(gpu, "plain"), (server, kvpack.vllm_layout("bf16", block_size=64, key_dim=64))]:
        assert len(re.findall(r"kvpack \S+ is loaded: mode strict", worker.log)) == 1
        assert worker.metric("kvpack_info", mode="strict", layout=layout) == 1
    assert (
        server.metric("kvpack_converted_requests_total")
        == server.metric("kvpack_conversion_seconds_count")
        >= 3
    )
    assert server.metric("kvpack_converted_bytes_total") > 0
    assert "fills the host buffer" in gpu.log
    assert "kv_both" not in gpu.log + server.log


def test_mixed_fleet(dynamo, server, prefill, expected):
    prefill(GPU)
    prefill(CPU)
    with server.witnessed("calls") as calls:
        for _ in range(8):
            assert_answers(dynamo.post(PROMPT), expected.answer)
    # A CPU's blocks need only their tail zeroed.
    assert set(tokens_converted(calls)) == {len(PROMPT), len(PROMPT) % 64}


def test_a_prefill_worker_is_replaced(dynamo, server, prefill, expected):
    """By another kind at the same address, so that nothing known of the first may be used for the second."""
    side_channel = 0
    for spec, tokens in [(GPU, len(PROMPT)), (CPU, len(PROMPT) % 64)]:
        worker = prefill(spec, side_channel=side_channel)
        with server.witnessed("calls") as calls:
            assert_answers(dynamo.post(PROMPT), expected.answer)
        assert tokens_converted(calls) == [tokens]
        worker.stop()
        side_channel = worker.side_channel


def test_shared_memory_beside_nixl(dynamo, server, prefill, expected):
    near, _ = prefill(NEAR), prefill(GPU)
    ways = ("shared_memory", "nixl")
    before = [server.metric("kvpack_peer_requests_total", way=way) for way in ways]
    for _ in range(6):
        assert_answers(dynamo.post(PROMPT), expected.answer)
    for prompt, answer in zip(SHARING_A_PREFIX, expected.sharing_a_prefix, strict=True):
        assert_answers(dynamo.post(prompt, salt="near and far"), answer)
    for way, count in zip(ways, before, strict=True):
        assert server.metric("kvpack_peer_requests_total", way=way) > count
    assert re.search(f":{near.side_channel}: .*; read from shared memory", server.log)


def test_a_ticket_is_checked_on_its_way_through_the_router(dynamo, server, prefill, expected):
    gpu = prefill(GPU)
    with gpu.witnessed("questions") as questions:
        assert_answers(dynamo.post(PROMPT), expected.answer)
    assert [(each["verb"], each["is_held"]) for each in questions] == [("hold", True), ("done", True)]
    assert server.metric("kvpack_unused_tickets_total", reason="other_prompt") == 0


def test_refusal(dynamo, server, prefill):
    prefill(replace(GPU, dtype="fp16"))
    server.wait_until(lambda: server.metric("kvpack_refused_requests_total", reason="dtype") > 0)
    before = server.metric("kvpack_refused_requests_total", reason="dtype")
    assert [dynamo.post(PROMPT).status_code for _ in range(3)] == [500] * 3
    server.wait_until(lambda: server.metric("kvpack_refused_requests_total", reason="dtype") == before + 3)
    assert server.log.count("they hold float16, not bfloat16") == 1
