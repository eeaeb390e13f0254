"""With default settings, a decoder serves only what its own model would have computed."""

import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import requests
import safetensors.torch
import torch
from client import answer_of, ask, decode, hand_off, post, prefill
from fleet import Spec, on_a_gpu
from models import YARN, random_prompt

GPU, DECODER = on_a_gpu("bf16", model="dense", chunk=256), Spec("decode", "bf16", model="dense")
PROMPT = random_prompt(300)


@pytest.fixture(scope="module", autouse=True)
def _alone(fleet):
    fleet.close()
    yield
    fleet.close()


def is_own(answer, decoder, prompt=PROMPT):
    """A hand-off sums in another order than the decoder alone does, so later tokens may differ."""
    own = answer_of(decode(decoder, prompt, None))
    return answer.logprobs[0] == pytest.approx(own.logprobs[0], abs=0.05)


def assert_refused(reply, source, decoder, cause):
    assert reply.status_code == 500, reply.text
    assert f"kvpack refuses KV blocks from 127.0.0.1:{source.side_channel}: {cause}" in decoder.log


def test_prompts_that_arrive_together_at_a_host_buffer(fleet):
    stock, source, decoder = fleet(replace(GPU, kvpack="off"), GPU, DECODER)
    prompts = [random_prompt(110 + 13 * seed, seed) for seed in range(12)]
    with ThreadPoolExecutor(12) as pool:
        for reply in pool.map(lambda prompt: hand_off(stock, decoder, prompt), prompts):
            assert_refused(reply, stock, decoder, "it does not run this release of kvpack")
        answers = list(pool.map(lambda prompt: ask(source, decoder, prompt), prompts))
    assert all(map(is_own, answers, [decoder] * 12, prompts))
    fleet.stop(stock.spec)


def test_another_rotary_table(fleet):
    source, decoder = fleet(replace(GPU, flags=(YARN,)), DECODER)
    assert not is_own(answer_of(decode(source, PROMPT, None)), decoder)
    assert_refused(hand_off(source, decoder, PROMPT, "yarn"), source, decoder, "its keys are turned by")
    assert is_own(answer_of(decode(decoder, PROMPT, None, "yarn")), decoder)
    fleet.stop(source.spec)


def reload_weights(server, folder):
    body = {"method": "reload_weights", "kwargs": {"weights_path": str(folder)}}
    requests.post(f"{server.url}/collective_rpc", json=body, timeout=120).raise_for_status()


def test_another_checkpoint_also_after_an_update(fleet):
    source, decoder = fleet(replace(GPU, model="dense-tuned"), DECODER)
    assert not is_own(answer_of(decode(source, PROMPT, None)), decoder)
    assert_refused(hand_off(source, decoder, PROMPT), source, decoder, "its weights are")

    reload_weights(source, fleet.folder_of("dense-copy"))
    converted = decoder.metric("kvpack_converted_requests_total")
    assert all(is_own(ask(source, decoder, PROMPT), decoder) for _ in range(2))
    decoder.wait_until(lambda: decoder.metric("kvpack_converted_requests_total") > converted)

    reload_weights(source, fleet.folder_of("dense-tuned"))
    first, second = (hand_off(source, decoder, PROMPT) for _ in range(2))
    assert first.status_code == 500 or is_own(answer_of(first), decoder)  # its ticket may be void
    assert second.status_code == 500
    fleet.close()


def load_adapter(server, folder, seed):
    generator, name = torch.Generator().manual_seed(seed), "base_model.model.model.layers.0.self_attn.v_proj"
    shapes = {f"{name}.lora_A.weight": (8, 128), f"{name}.lora_B.weight": (256, 8)}
    tensors = {key: 0.1 * torch.randn(shape, generator=generator) for key, shape in shapes.items()}
    safetensors.torch.save_file(tensors, folder / "adapter_model.safetensors")
    config = {"r": 8, "lora_alpha": 16, "target_modules": ["v_proj"], "peft_type": "LORA"}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    body = {"lora_name": "adapter", "lora_path": str(folder), "load_inplace": seed > 1}
    requests.post(f"{server.url}/v1/load_lora_adapter", json=body, timeout=120).raise_for_status()


def test_one_adapters_name_with_other_weights(fleet, tmp_path_factory):
    source, decoder = fleet(*(replace(spec, flags=("--enable-lora",)) for spec in (GPU, DECODER)))

    def with_the_adapter():
        transfer = {"do_remote_decode": True}
        reply = post(source, PROMPT, model="adapter", max_tokens=1, kv_transfer_params=transfer)
        ticket = reply.json()["kv_transfer_params"]
        return post(decoder, PROMPT, model="adapter", max_tokens=1, kv_transfer_params=ticket)

    for seed, server in enumerate([source, decoder]):
        load_adapter(server, tmp_path_factory.mktemp("adapter"), seed)
    assert_refused(with_the_adapter(), source, decoder, "its LoRA adapter 'adapter' has other weights")
    assert is_own(ask(source, decoder, PROMPT), decoder)
    for server in (source, decoder):
        load_adapter(server, tmp_path_factory.mktemp("adapter"), seed=2)
    assert [with_the_adapter().ok for _ in range(2)] == [True] * 2
    decoder.wait_until(lambda: decoder.metric("kvpack_converted_requests_total") >= 2)
    fleet.close()


def test_a_latent_cache(fleet):
    source, decoder = fleet(
        *(Spec(role, "bf16", model="latent", block_size=0) for role in ("prefill", "decode"))
    )
    assert is_own(answer_of(decode(decoder, PROMPT, prefill(source, PROMPT))), decoder)
    decoder.wait_for_metric(1, "kvpack_converted_requests_total")
