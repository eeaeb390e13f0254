"""Requests whose caches differ. The model fills a request's blocks with its word, and reads them."""

import time

from vllm.v1.request import RequestStatus

PENGUIN, TOMATO = 1.0, 2.0


def send(node, word, num_tokens, ticket=None, first_token=None, **options):
    first_token = int(word) * 2000 if first_token is None else first_token
    request = node.submit(num_tokens, ticket and dict(ticket), first_token, **options)
    request.word, request.answer, request.loaded = word, None, 0
    return request


def step(node):
    def model(name, tables):
        request = node.scheduler.requests[name]
        if request.answer is None:
            request.loaded = request.num_computed_tokens - node.scheduled_tokens[name]
        for cache, table in zip(node.caches.values(), tables, strict=True):
            cache[table[-(-request.loaded // 64) :]] = request.word
        found = {value for layer in node.layers.read(tables) for value in layer.flatten(1)[:, 0].tolist()}
        request.answer = {value for value in found if value > 0}  # neither the tail's zeros nor NaN

    for output in node.step(model):
        if output.kv_transfer_params:
            node.tickets[output.request_id] = output.kv_transfer_params


def run(nodes, until):
    deadline = time.monotonic() + 60
    while not until():
        assert time.monotonic() < deadline, "it never happened"
        for node in nodes:
            step(node)
        time.sleep(0.001)


def answers(nodes, *requests):
    """None for a request that failed."""
    run(nodes, lambda: all(request.is_finished() for request in requests))
    return [None if each.status == RequestStatus.FINISHED_ERROR else each.answer for each in requests]


def ticket_for(source, word, num_tokens, **options):
    request = send(source, word, num_tokens, {"do_remote_decode": True}, **options)
    answers([source], request)
    step(source)  # which starts the lease
    return source.tickets[request.request_id]


def holds(source, ticket):
    return ticket["remote_request_id"] in source.scheduler.requests


def was_notified(source, ticket):
    return ticket["remote_request_id"] not in source.worker.connector_worker._reqs_to_send


def overwrite(source):
    """Other clients' prompts take every free block."""
    for index in range(8):
        answers([source], send(source, TOMATO, 512, first_token=5000 + index))
