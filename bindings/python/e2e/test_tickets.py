"""Tickets that name blocks which no longer hold the request's prompt, or never did."""

import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import vllm
from client import post, prefill, prompt
from oracle import cpu_prefill, decoder

LEASE = 12
RELEASE = tuple(map(int, vllm.__version__.split(".")[:2]))
# fp32, which any CPU computes quickly. The prefill server has room for one prompt of 1,800 tokens, and the
# decoder for six. Without a prefix cache, the next prompt takes the blocks that were just freed.
SOURCE = replace(cpu_prefill("fp32"), caches_prefixes=False, lease=LEASE, cache_mib=96)
DECODER = decoder("fp32", caches_prefixes=False, lease=LEASE, cache_mib=512)


@pytest.fixture(scope="module")
def _alone(fleet):
    fleet.close()
    yield
    fleet.close()


@pytest.fixture
def pairs(fleet, _alone):
    """Stock servers, and ones with kvpack."""
    servers = fleet(*(replace(spec, kvpack=mode) for mode in ("off", "on") for spec in (SOURCE, DECODER)))
    return servers[:2], servers[2:]


def words(reply):
    """None if the request failed."""
    if not reply.ok:
        return None
    choices = sorted(reply.json()["choices"], key=lambda choice: choice["index"])
    return [choice["text"].split('"')[0] for choice in choices]


def answer(server, tokens, ticket, **fields):
    return words(post(server, tokens, kv_transfer_params=ticket, **{"max_tokens": 4} | fields))


def overwrite(source, num_tokens):
    """Other clients' prompts take every block."""
    for _ in range(2048 // num_tokens + 1):
        assert post(source, prompt(num_tokens, "tomato"), max_tokens=1).ok


def siblings_that_do_not_fit(source, server):
    tokens = prompt(1800, "penguin")
    ticket = prefill(source, tokens)
    with ThreadPoolExecutor() as pool:
        reply = pool.submit(
            answer, server, tokens, ticket, n=8, temperature=0.01, max_tokens=50, ignore_eos=True
        )
        server.wait_until(lambda: server.metric("num_requests_running") > 0)
        with server.paused():  # as if its first six samples were long
            assert post(source, prompt(1800, "tomato"), max_tokens=1).ok
        return reply.result(), ["penguin"] * 8


def a_retry(source, server):
    tokens = prompt(500, "penguin")
    ticket = prefill(source, tokens) | {"remote_blocks_expiry_time": None}  # in time, however slow this host
    assert answer(server, tokens, ticket) == ["penguin"]
    overwrite(source, 500)
    return answer(server, tokens, ticket), ["penguin"]


def a_ticket_after_its_lease(source, server):
    tokens = prompt(500, "penguin")
    ticket = prefill(source, tokens)
    time.sleep(LEASE + 1)
    overwrite(source, 500)
    return answer(server, tokens, ticket), ["penguin"]


def a_list_of_prompts(source, server, first_length=100):
    prompts = [prompt(first_length, "penguin"), prompt(100, "tomato")]
    return answer(server, prompts, prefill(source, prompts)), ["penguin", "tomato"]


def a_list_that_starts_with_a_longer_prompt(source, server):
    return a_list_of_prompts(source, server, first_length=200)


@pytest.mark.parametrize(
    ("case", "labels", "count"),
    [
        (a_retry, {"reason": "expired"}, 1),
        (a_ticket_after_its_lease, {"reason": "expired"}, 1),
        (siblings_that_do_not_fit, {"reason": "expired"}, 2),
        # The reason depends on whether the ticket's own prompt has read it before the other one arrives.
        (a_list_of_prompts, {}, 1),
        (a_list_that_starts_with_a_longer_prompt, {}, 1),
    ],
)
def test_no_answer_comes_from_another_prompt(pairs, case, labels, count):
    stock, (source, server) = pairs
    before = server.metric("kvpack_unused_tickets_total", **labels)
    (wrong, expected), (right, _) = case(*stock), case(source, server)
    print(f"\nstock vLLM: {wrong}\nkvpack:     {right}")
    # From 0.35 vLLM fails a read after the lease.
    may_fail = case in (a_ticket_after_its_lease, siblings_that_do_not_fit) and RELEASE >= (0, 35)
    assert wrong != expected
    assert wrong or may_fail
    assert right == expected
    server.wait_for_metric(before + count, "kvpack_unused_tickets_total", **labels)


def test_every_sample_reads_a_fresh_ticket(pairs):
    _, (source, server) = pairs
    unused, errors = server.metric("kvpack_unused_tickets_total"), source.log.count("ERROR")
    tokens = prompt(70, "penguin")
    for _ in range(12):
        assert answer(server, tokens, prefill(source, tokens), n=4, temperature=0.01) == ["penguin"] * 4
    assert (server.metric("kvpack_unused_tickets_total"), source.log.count("ERROR")) == (unused, errors)


@pytest.mark.usefixtures("_alone")
def test_a_prompt_whose_images_only_the_peer_has_is_never_computed(fleet):
    source, server = fleet(SOURCE, DECODER)
    tokens = prompt(100, "penguin")

    def ticket():
        return prefill(source, tokens) | {"kvpack_has_media": True}

    assert answer(server, tokens, ticket() | {"remote_request_id": "freed"}, logprobs=1) is None
    assert answer(server, tokens, ticket(), prompt_logprobs=1, max_tokens=1) is None
    assert answer(server, tokens, ticket()) == ["penguin"]
    server.wait_for_metric(2, "kvpack_refused_requests_total", reason="media")
