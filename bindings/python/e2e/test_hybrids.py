"""Tiny random models with a hybrid cache. Their text means nothing, so their logprobs are the evidence."""

from dataclasses import replace

import pytest
import torch
import transformers
from client import answer_of, ask, decode, hand_off, prefill, prompt, tokenizer
from oracle import cpu_prefill, decoder, gpu_prefill

# Large weights make attention sharp, so that a misplaced key changes the result.
SMALL = {"hidden_size": 128, "intermediate_size": 128, "vocab_size": 49152, "initializer_range": 0.2}
SMALL |= {"num_attention_heads": 2, "num_key_value_heads": 2, "max_position_embeddings": 2048}
WINDOW = 150
GEMMA = transformers.Gemma3TextConfig(
    **SMALL,
    head_dim=64,
    num_hidden_layers=6,
    sliding_window=WINDOW,
    layer_types=["sliding_attention", "sliding_attention", "full_attention"] * 2,
)
MAMBA = transformers.GraniteMoeHybridConfig(
    **SMALL,
    num_hidden_layers=4,
    layer_types=["mamba", "attention"] * 2,
    num_local_experts=0,
    num_experts_per_tok=0,
    shared_intermediate_size=128,
    position_embedding_type="rope",
    mamba_n_heads=8,
    mamba_d_head=32,
    mamba_d_state=16,
)


@pytest.fixture
def servers(fleet, tmp_path):
    """A stock CPU prefill server, a GPU one, a stock decoder and a strict one."""

    def start(config, **of_prefill):
        torch.manual_seed(0)
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
        tokenizer().save_pretrained(tmp_path)
        cpu = replace(cpu_prefill("bf16"), **of_prefill)
        gpu = replace(gpu_prefill("bf16"), kvpack="strict", **of_prefill)
        specs = cpu, gpu, decoder("bf16", "off"), decoder("bf16", "strict")
        return fleet(*(replace(spec, model=str(tmp_path)) for spec in specs))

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
    cpu, gpu, stock, server = servers(GEMMA)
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
        assert ask(cpu, server, edge) == alone
    assert [call["num_tokens"] for call in calls] == [len(edge) - 1] * 3


def test_mamba(servers):
    # vLLM 0.32's CPU prefill fails on the states that a prefix cache keeps. The decoders have one.
    cpu, gpu, stock, server = servers(MAMBA, caches_prefixes=False)
    check_against_the_oracle(cpu, gpu, stock, server, [97, 129, 481, 520])
    assert hand_off(cpu, server, prompt(97)).status_code == 500
    assert "it names only the backend of its recurrent layers" in server.log

    # Stock vLLM takes the GPU for a CPU, and answers with HTTP 200.
    assert ask(gpu, stock, prompt(97)) != ask(cpu, stock, prompt(97))
