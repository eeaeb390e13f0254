"""A server without a connector decodes with kvpack's attention, and answers as vLLM's does."""

import functools
import json
import statistics
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
import transformers
from client import post, prompt, tokenizer
from fleet import Spec, model_folder
from models import random_prompt

DENSE = Spec("decode", "bf16", model="dense", connector="", chunk=128)
DRAFTS = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 2, "prompt_lookup_min": 1}
DECODES = "kvpack's attention decodes layers with"


@pytest.fixture(autouse=True)
def _alone(fleet):
    fleet.close()
    yield
    fleet.close()


def both(fleet, spec):
    stock, ours = fleet(replace(spec, attention="off"), spec)
    assert "connector none, attention vllm" in stock.log
    assert "connector none, attention kvpack" in ours.log
    assert DECODES not in stock.log
    assert DECODES in ours.log
    assert "to vLLM's attention" not in ours.log
    return stock, ours


def decode_all(server, prompts, max_tokens):
    """Each new token of each, with the likeliest's logprobs. Later prompts prefill beside decodes."""

    def decode(prompt):
        options = {
            "max_tokens": max_tokens,
            "logprobs": 5,
            "return_tokens_as_token_ids": True,
            "ignore_eos": True,
        }
        reply = post(server, prompt, **options)
        assert reply.ok, reply.text
        logprobs = reply.json()["choices"][0]["logprobs"]
        return list(zip(logprobs["tokens"], logprobs["top_logprobs"], strict=True))

    with ThreadPoolExecutor(len(prompts)) as pool:
        return list(pool.map(decode, prompts))


def alike(theirs, ours):
    """The steps that follow the same tokens."""
    for step, ((their_token, their_top), (our_token, our_top)) in enumerate(zip(theirs, ours, strict=True)):
        yield step, their_top, our_top
        if their_token != our_token:
            return


@pytest.mark.parametrize(
    "changes",
    [
        {"is_eager": False},
        {"ranks": 2},
        {"model": "window"},
        {"model": "sinks"},
        {"model": "mamba", "caches_prefixes": False},  # with one, vLLM 0.32's CPU prefill fails
        {"model": "gdn"},
        {"flags": (f"--speculative-config={json.dumps(DRAFTS)}",)},
    ],
    ids=["compiled", "two-ranks", "window", "sinks", "mamba", "gdn", "drafts"],
)
def test_it_answers_as_vllms_attention_does(fleet, changes):
    # In f16 the two seldom round to another token, but vLLM runs the other models only in bf16.
    spec = replace(DENSE, dtype="bf16" if "model" in changes else "fp16", **changes)
    stock, ours = both(fleet, spec)
    prompts = [random_prompt(length, seed=length) for length in (40, 200, 700, 1500, 333, 1)]
    answers = zip(*(decode_all(server, prompts, 24) for server in (stock, ours)), strict=True)
    errors = [
        statistics.mean(abs(their_top[token] - our_top[token]) for token in their_top.keys() & our_top.keys())
        for pair in answers
        for _, their_top, our_top in alike(*pair)
    ]
    print(f"\n{len(errors)} steps, off by {statistics.mean(errors):.4f} and at most {max(errors):.4f}")
    assert len(errors) > 50
    assert statistics.mean(errors) < (0.02 if spec.dtype == "bf16" else 0.004)
    if spec.flags:
        ours.wait_until(lambda: ours.metric("spec_decode_num_draft_tokens_total") > 20)


@functools.cache
def in_f32():
    return transformers.AutoModelForCausalLM.from_pretrained(model_folder(), dtype=torch.float32)


@pytest.mark.parametrize("dtype", ["bf16", "fp16", "fp8"])
def test_logprobs_are_no_further_from_f32_than_vllms(fleet, dtype):
    if dtype == "fp8" and not torch.cpu._is_avx512_supported():
        pytest.skip("vLLM holds fp8 only with AVX-512")
    servers = both(fleet, Spec("decode", dtype, connector="", cache_mib=1024))
    text = tokenizer().encode(" ".join(each.__doc__ for each in (json, functools, statistics)))
    prompts = [prompt(130)] + [
        text[start : start + 60 + 2 * seed] for seed, start in enumerate(range(0, 1890, 20))
    ]
    errors = {"vllm": [], "kvpack": []}
    for tokens, theirs, ours in zip(
        prompts, *(decode_all(each, prompts, 64) for each in servers), strict=True
    ):
        steps = list(alike(theirs, ours))[1:]  # the first is the prefill's
        answer = [int(token.removeprefix("token_id:")) for token, _ in theirs[: len(steps)]]
        with torch.inference_mode():
            right = in_f32()(torch.tensor([tokens + answer])).logits[0, len(tokens) - 1 :].log_softmax(1)
        for step, *tops in steps:
            ids = {token: int(token.removeprefix("token_id:")) for token in tops[0].keys() & tops[1].keys()}
            for each, top in zip(errors.values(), tops, strict=True):
                each.append(
                    statistics.mean(abs(top[token] - float(right[step, ids[token]])) for token in ids)
                )
    means = {name: statistics.mean(each) for name, each in errors.items()}
    differences = [ours - theirs for theirs, ours in zip(*errors.values(), strict=True)]
    noise = statistics.stdev(differences) / len(differences) ** 0.5
    print(f"\n{dtype}: over {len(differences)} tokens, off by {means}, with a standard error of {noise:.5f}")
    assert len(differences) > 1000
    assert means["kvpack"] < means["vllm"] + 3 * noise
