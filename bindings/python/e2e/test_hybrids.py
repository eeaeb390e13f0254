"""Tiny random models with a hybrid cache, through the stand-in's host buffer."""

from dataclasses import replace

import pytest
from client import answer_of, ask, decode, hand_off, prefill
from fleet import through_nixl
from models import WINDOW
from models import random_prompt as prompt
from oracle import cpu_prefill, decoder, gpu_prefill


@pytest.fixture
def servers(fleet):
    """A stock CPU prefill server, a GPU one, a stock decoder and one with kvpack."""

    def start(model, **of_prefill):
        cpu = replace(cpu_prefill("bf16", "off"), **of_prefill)
        gpu = replace(gpu_prefill("bf16"), sends="plain", **of_prefill)
        specs = cpu, gpu, decoder("bf16", "off"), through_nixl(decoder("bf16"))
        return fleet(*(replace(spec, model=model) for spec in specs))

    fleet.close()
    yield start
    fleet.close()


def check_against_the_oracle(cpu, gpu, stock, server, lengths):
    for length in lengths:
        # The last two share a salt and so a prefix.
        salt = "shared" if length in lengths[-2:] else None
        expected = ask(cpu, stock, prompt(length), salt)
        with gpu.switched_on("stale-nan"):
            assert ask(gpu, server, prompt(length), salt) == expected, length
    assert server.metric("kvpack_converted_requests_total") == len(lengths)

    # The answer does depend on the cache.
    other = decode(stock, prompt(length), prefill(cpu, prompt(length)[::-1]))
    assert answer_of(other).logprobs != expected.logprobs


def test_sliding_window(servers):
    cpu, gpu, stock, server = servers("window")
    with server.witnessed("calls") as calls:
        check_against_the_oracle(cpu, gpu, stock, server, [97, WINDOW, 256, 467, 520])
    # One call for each of three groups. Of 467 tokens a window keeps those from 256 on, and 520 hit 448.
    tokens = [sorted(call["num_tokens"] for call in calls[start : start + 3]) for start in (0, 9, 12)]
    assert tokens == [[97] * 3, [211, 211, 467], [72] * 3]
    assert hand_off(gpu, stock, prompt(97)).status_code == 500

    # The last token's window starts at a block's end, which a stock hand-off loses. So the oracle is a
    # server that computes the whole prompt.
    edge = prompt(WINDOW + 63)
    alone = answer_of(decode(stock, edge, None))
    assert ask(cpu, stock, edge).logprobs != pytest.approx(alone.logprobs, abs=0.001)
    with server.witnessed("calls") as calls:
        assert ask(gpu, server, edge).logprobs == pytest.approx(alone.logprobs, abs=0.001)
    assert [call["num_tokens"] for call in calls] == [len(edge) - 1] * 3


def test_mamba(servers):
    # vLLM 0.32's CPU prefill fails on the states that a prefix cache keeps. The decoders have one.
    cpu, gpu, stock, server = servers("mamba", caches_prefixes=False)
    check_against_the_oracle(cpu, gpu, stock, server, [97, 129, 481, 520])
    assert hand_off(cpu, server, prompt(97)).status_code == 500
    assert "it does not run this release of kvpack" in server.log

    # Stock vLLM takes the GPU for a CPU, and answers with HTTP 200.
    assert ask(gpu, stock, prompt(97)) != ask(cpu, stock, prompt(97))


def test_gdn(servers, fleet):
    cpu, gpu, stock, server = servers("gdn", caches_prefixes=False)
    check_against_the_oracle(cpu, gpu, stock, server, [97, 129, 385, 520])
    assert server.metric("prefix_cache_hits_total") == 384
    expected = ask(cpu, stock, prompt(97))
    assert ask(gpu, stock, prompt(97)) != expected
    with server.switched_on("skip-state"):
        assert ask(gpu, server, prompt(97)).logprobs[0] != pytest.approx(expected.logprobs[0], abs=0.1)

    # Each of two ranks takes one head, and they sum in another order than the oracle does.
    fleet.stop(cpu.spec, stock.spec, server.spec)
    _, two_ranks = fleet(gpu.spec, replace(server.spec, ranks=2))
    assert ask(gpu, two_ranks, prompt(97)).logprobs[0] == pytest.approx(expected.logprobs[0], abs=0.1)
