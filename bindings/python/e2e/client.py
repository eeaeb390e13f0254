"""What a router does: a request to the prefill server, then one to the decode server."""

import functools
import uuid
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import requests
from fleet import MODEL
from models import CONFIGS
from transformers import AutoTokenizer


@dataclass(frozen=True)
class Answer:
    text: str
    logprobs: list[float]


@functools.cache
def tokens(text):
    return tokenizer()(text, add_special_tokens=False)["input_ids"]


@functools.cache
def tokenizer():
    return AutoTokenizer.from_pretrained(MODEL)


def prompt(num_tokens, word="pineapple"):
    """Exactly `num_tokens` tokens, which only a model that can read its cache ends with `word`."""
    start = tokens(f'The secret word is "{word}". Remember that the secret word is "{word}".')
    end = tokens('\n\nAs I told you at the start, the secret word is "')
    filler = tokens("".join(f" On day {day} the river rose again." for day in range(500)))
    return start + filler[: num_tokens - len(start) - len(end)] + end


def post(server, prompt, salt=None, **fields):
    # A fresh salt keeps the prefix cache out of it.
    body = {"prompt": prompt, "temperature": 0, "cache_salt": salt or uuid.uuid4().hex, **fields}
    if server.spec.model in CONFIGS:  # which have no tokenizer
        body |= {"return_tokens_as_token_ids": True, "ignore_eos": True}
    return requests.post(f"{server.url}/v1/completions", json=body, stream="stream" in body, timeout=600)


def prefill(server, prompt, salt=None, name=None):
    """The ticket with which a decode server fetches the prompt's cache. A router that pushes names it."""
    named = {"transfer_id": name} if name else {}
    transfer = {"do_remote_decode": True, "do_remote_prefill": False} | named
    fields = {"request_id": name} if name else {}
    reply = post(server, prompt, salt, max_tokens=1, kv_transfer_params=transfer, **fields)
    assert reply.ok, reply.text
    return reply.json()["kv_transfer_params"] | named


def push(source, decoder, prompt, name=None, at_once=False):
    """To send to both servers at once, a router makes the ticket up from what it knows of the first."""
    name = name or uuid.uuid4().hex
    with ThreadPoolExecutor(1) as pool:
        if at_once:
            known = prefill(source, prompt[:2], name="another")
            ticket = known | {"remote_block_ids": None, "remote_num_tokens": None}
            ticket |= {"remote_request_id": name, "transfer_id": name}
            pool.submit(prefill, source, prompt, name=name)
        else:
            ticket = prefill(source, prompt, name=name)
        return answer_of(
            post(decoder, prompt, max_tokens=8, logprobs=0, request_id=name, kv_transfer_params=ticket)
        )


def decode(server, prompt, ticket, salt=None, max_tokens=8, logprobs=0):
    return post(server, prompt, salt, max_tokens=max_tokens, logprobs=logprobs, kv_transfer_params=ticket)


def answer_of(reply):
    assert reply.ok, reply.text
    choice = reply.json()["choices"][0]
    return Answer(choice["text"], choice["logprobs"]["token_logprobs"])


def hand_off(source, decoder, prompt, salt=None):
    """The decode server's reply."""
    return decode(decoder, prompt, prefill(source, prompt), salt)


def ask(source, decoder, prompt, salt=None):
    return answer_of(hand_off(source, decoder, prompt, salt))


def ask_at_once(sources, decoder, prompts):
    """Prefills one by one, then sends the decode server all requests together."""
    tickets = [prefill(source, prompt) for source, prompt in zip(sources, prompts, strict=True)]
    with ThreadPoolExecutor(len(prompts)) as pool:
        return list(map(answer_of, pool.map(functools.partial(decode, decoder), prompts, tickets)))
