"""A server with a GPU's plain rows and a CPU server share the files of vLLM's ExampleConnector."""

import pytest
from client import answer_of, ask, decode
from fleet import Spec, through_nixl
from models import random_prompt

ON_A_STORE = Spec("prefill", "bf16", "strict", emulate="plain", model="dense", store="files")
BESIDE_A_STORE = through_nixl(Spec("decode", "bf16", "strict", model="dense", store="files"))


def answer(server, prompt):
    return answer_of(decode(server, prompt, None))


def is_close(one, other):
    return one.logprobs[:2] == pytest.approx(other.logprobs[:2], abs=0.05)


def test_a_store_both_ways_and_beside_nixl(fleet):
    gpu, cpu = fleet(ON_A_STORE, BESIDE_A_STORE)
    loaded = cpu.metric("kvpack_store_bytes_total", direction="load")
    for seed, (first, second) in enumerate([(gpu, cpu), (cpu, gpu)], start=1):
        prompt, hits = random_prompt(300, seed), second.metric("external_prefix_cache_hits_total")
        computed = answer(first, prompt)
        # Each loads 256 tokens and computes the same 44, so their sums are in the same order.
        assert answer(second, prompt) == answer(first, prompt)
        assert is_close(answer(second, prompt), computed)
        second.wait_for_metric(hits + 2 * 256, "external_prefix_cache_hits_total")
    cpu.wait_for_metric(loaded + 3 * 256 * 4 * 2 * 256 * 2, "kvpack_store_bytes_total", direction="load")

    prompt, converted = random_prompt(300, 3), cpu.metric("kvpack_converted_requests_total")
    assert is_close(ask(gpu, cpu, prompt), answer(gpu, prompt))
    cpu.wait_for_metric(converted + 1, "kvpack_converted_requests_total")
    with cpu.switched_on("skip-state"):  # which skips every move that has no count of tokens
        assert not is_close(answer(cpu, random_prompt(300, 1)), answer(gpu, random_prompt(300, 1)))
