"""A decoder answers only from a prompt's own images and embeddings, also if it was not sent them."""

import functools
from types import SimpleNamespace

import pytest
import torch
from hand_offs import metrics, unused
from prompts import PENGUIN, TOMATO, answers, holds, run, send, step, ticket_for
from vllm.multimodal import inputs as mm
from vllm.v1.engine import FinishReason
from vllm.v1.outputs import LogprobsLists
from vllm.v1.request import Request

from kvpack.vllm.tickets import reader, requests


@pytest.fixture
def server(node):
    return functools.partial(node, dims=(64,), dtype="float16")


def image(name, embeds=None):
    kind, tensor = ("pixel_values", torch.zeros(3, 8)) if embeds is None else ("image_embeds", embeds)
    data = mm.MultiModalKwargsItem({kind: mm.MultiModalFieldElem(tensor, mm.MultiModalBatchedField())})
    position = mm.PlaceholderRange(offset=10, length=20)
    return {"mm_features": [mm.MultiModalFeatureSpec(data, "image", name, position)]}


PLACEHOLDER = image("placeholder", torch.full((20, 8), 3.0))


def embeddings(seed):
    return {"prompt_embeds": torch.randn(100, 8, generator=torch.Generator().manual_seed(seed))}


@pytest.fixture(autouse=True)
def _no_encoder(monkeypatch):
    monkeypatch.setattr(Request, "has_encoder_inputs", False)


@pytest.mark.parametrize(
    ("prefilled", "other"),
    [
        (image("a"), image("b")),
        ({}, image("b")),
        (image("a", torch.randn(20, 8)), image("b", torch.randn(20, 8))),
        (embeddings(0), embeddings(1)),
    ],
    ids=["image", "added-image", "image-embedding", "prompt-embedding"],
)
def test_the_same_tokens_may_still_be_another_prompt(server, prefilled, other):
    source, decoder = server(), server()
    for word, options, loaded in [(TOMATO, other, 0), (PENGUIN, prefilled, 99)]:
        ticket = ticket_for(source, PENGUIN, 100, first_token=0, **prefilled)
        request = send(decoder, word, 100, ticket, first_token=0, **options)
        assert answers([decoder, source], request) == [{word}]
        assert request.loaded == loaded
    assert unused(decoder) == {"other_prompt": 1}


@pytest.mark.parametrize("policy", ["fail", "recompute"])
@pytest.mark.parametrize("media", [{}, PLACEHOLDER], ids=["none", "dynamo"])
def test_a_decoder_that_lacks_the_images_loads_them_or_fails(server, log, media, policy):
    source, decoder = server(), server(prefix_caching=True, policy=policy)
    ticket = ticket_for(source, PENGUIN, 50, **image("a"))
    assert answers([decoder, source], send(decoder, PENGUIN, 50, ticket, **media)) == [{PENGUIN}]
    run([decoder, source], lambda: not holds(source, ticket))
    assert answers([decoder, source], send(decoder, PENGUIN, 50, ticket, **media)) == [None]
    assert "It fails, since its images are not here" in log.text
    assert not decoder.scheduler.requests


@pytest.mark.parametrize(
    ("media", "dropped"),
    [({}, None), (PLACEHOLDER, None), ({}, reader.HAS_MEDIA)],
    ids=["none", "dynamo", "bare-ticket"],
)
def test_its_prefix_cache_does_not_answer_from_another_image(server, media, dropped):
    source, decoder = server(), server(prefix_caching=True)
    for word, name in [(PENGUIN, "a"), (TOMATO, "b")]:
        ticket = ticket_for(source, word, 200, first_token=0, **image(name))
        ticket.pop(dropped, None)
        request = send(decoder, word, 200, ticket, first_token=0, **media)
        assert answers([decoder, source], request) == [{word}]


@pytest.mark.parametrize("cause", ["preemption", "refusal", "prompt logprobs"])
def test_it_never_computes_a_prompt_without_its_images(server, cause):
    source = server(weights={} if cause == "refusal" else None)
    decoder, ticket = server(policy="recompute"), ticket_for(source, PENGUIN, 100, **image("a"))
    sampling = {"prompt_logprobs": 1} if cause == "prompt logprobs" else {}
    request = send(decoder, PENGUIN, 100, ticket, max_tokens=20, sampling=sampling, **PLACEHOLDER)
    if cause == "preemption":
        run([decoder, source], lambda: request.answer)
        decoder.scheduler.reset_prefix_cache(reset_running_requests=True)
    outputs = []
    run([source], lambda: outputs.extend(decoder.step()) or request.is_finished())
    assert [(each.new_token_ids, each.finish_reason) for each in outputs] == [([], FinishReason.ERROR)]
    step(decoder)
    assert metrics(decoder)["kvpack_refused_requests_total media"] == 1
    assert not decoder.scheduler.requests


@pytest.mark.skipif(not hasattr(LogprobsLists, "gather_requests"), reason="vLLM packs logprobs from 0.36")
def test_a_failed_request_has_its_place_among_a_steps_logprobs(server):
    decoder = server()
    requests.fail(send(decoder, PENGUIN, 100))
    packed = LogprobsLists(*torch.zeros(3, 1, 1).numpy()).gather_requests([(0, 0, 1)], 1)
    batch = SimpleNamespace(outputs=["another request's"], packed_logprobs=packed)
    requests._end_the_failing(lambda _: {0: batch}, decoder.scheduler)
    assert [len(packed.slice_request(index).logprobs) for index in range(len(batch.outputs))] == [1, 0]


def test_a_text_prompt_is_computed_whatever_its_ticket_was_for(server):
    source, decoder = server(), server()
    request = send(decoder, TOMATO, 50, ticket_for(source, PENGUIN, 50, **image("a")))
    assert answers([decoder, source], request) == [{TOMATO}]
