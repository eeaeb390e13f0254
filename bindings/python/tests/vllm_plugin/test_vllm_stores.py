"""Other connectors on a CPU. A store must hold a GPU's bytes, and attention must read vLLM's own."""

import pytest
import torch
import toy_store
from caches import BLOCKS
from hand_offs import GDN, GEMMA, GPU, MAMBA, metrics, prefill, rows
from prompts import run
from toy_store import HELD

from kvpack.vllm.store.sparse import SparseCopy

TOY, PLAIN = {"connector": "ToyStore", "module": "toy_store"}, {"kvpack_store_layout": "plain"}
CHILD = {"kv_connector": "ToyStore", "kv_connector_module_path": "toy_store", "kv_role": "kv_both"}


@pytest.fixture
def server(node):
    def start(**options):
        started = node(**TOY | options)
        started.forward = toy_store.forward
        return started

    HELD.clear()
    return start


def finish(server, request):
    while server.scheduler.has_requests():
        server.step()
    assert request.is_finished()
    return request


def ask(server, num_tokens, **options):
    return finish(server, server.submit(num_tokens, None, **options))


def is_right(request, loaded):
    assert request.first_computed == loaded
    return not hasattr(request, "wrong_reads")


def holds_plain_rows(num_tokens, name="layers.2.attn"):
    blocks = torch.stack([HELD[name, at] for at in range(-(-num_tokens // 64))])
    return blocks.transpose(1, 2).flatten(0, 1)[:num_tokens].equal(rows(128)[:num_tokens].bfloat16())


def resident_blocks(server):
    """Rounded down, since the null block has a page in each layer."""
    return int(server.worker._Store__mirror.memory.resident_share() * BLOCKS)


@pytest.mark.parametrize("has", [128, 150], ids=["whole-blocks", "inside-a-block"])
@pytest.mark.parametrize("loads", ["at-once", "by-layer", "later"])
def test_a_load_is_packed_before_attention_reads_it(server, loads, has):
    ask(server(**GPU, saves="at-once"), 200)
    cpu = server(**PLAIN, loads=loads, has=has)
    assert is_right(ask(cpu, 200, max_tokens=3), has)
    counts = metrics(cpu)
    assert counts["kvpack_store_bytes_total load"] == has * 3 * 2 * 128 * 2
    assert counts["kvpack_store_seconds_total load"] > 0
    assert resident_blocks(cpu) == 0


@pytest.mark.parametrize("loads", ["at-once", "later"])
def test_a_store_that_rewrites_cached_blocks_spoils_none(server, loads):
    ask(server(**GPU, saves="at-once"), 300)
    cpu = server(**PLAIN, loads=loads)
    running = cpu.submit(140, None, max_tokens=9)
    cpu.step()
    cpu.scheduler.connector.has = 256
    assert is_right(ask(cpu, 300), 256)
    assert is_right(running, 0)


@pytest.mark.parametrize("saves", ["at-once", "by-layer", "later", "at-the-end"])
def test_a_save_is_plain_also_of_chunks_and_cached_blocks(server, saves):
    cpu = server(**PLAIN, saves=saves, chunk=50)
    for num_tokens, cached in [(100, 0), (230, 64)]:
        HELD.clear()
        assert is_right(ask(cpu, num_tokens), cached)
        assert holds_plain_rows(num_tokens)
    assert metrics(cpu)["kvpack_store_bytes_total save"] == 330 * 3 * 2 * 128 * 2


def test_decoded_tokens_are_saved_too(server):
    ask(server(**PLAIN, saves="at-the-end"), 100, max_tokens=41)
    assert holds_plain_rows(140)


def test_only_blocks_that_the_store_may_still_read_are_resident(server):
    cpu = server(**PLAIN, saves="later")
    cpu.worker.is_slow = True
    request = cpu.submit(200, None)
    for _ in range(3):
        cpu.step()
    assert request.is_finished()
    assert resident_blocks(cpu) == 3  # and 8 tokens
    cpu.worker.is_slow = False
    finish(cpu, request)
    assert holds_plain_rows(200)
    assert resident_blocks(cpu) == 0


def test_a_preempted_request_is_saved_from_its_new_blocks(server):
    cpu = server(**PLAIN, saves="at-the-end")
    request = cpu.submit(100, None, max_tokens=6)
    cpu.step()
    cpu.scheduler.reset_prefix_cache(reset_running_requests=True)
    assert finish(cpu, request).num_preemptions == 1
    assert holds_plain_rows(105)


def test_a_late_save_finds_the_blocks_that_a_window_has_dropped(server):
    ask(server(**PLAIN, **GEMMA, saves="later"), 400)
    assert holds_plain_rows(400, "layers.0.attn")


def test_a_late_save_finds_the_blocks_of_before_a_preemption(server):
    cpu = server(**PLAIN, saves="later")
    request = cpu.submit(200, None, max_tokens=6)
    cpu.step()
    cpu.scheduler.reset_prefix_cache(reset_running_requests=True)
    assert request.num_preemptions == 1
    cpu.scheduler.waiting.remove_request(request)  # as if it found no room
    cpu.step()
    cpu.worker._save(cpu.caches, cpu.worker._late_saves)
    assert holds_plain_rows(200)


def test_state_that_is_mirrored_again_is_never_half_way(server):
    cpu = server(**PLAIN, **GDN)
    cpu.submit(100, None, max_tokens=2)
    cpu.step()
    mirror = cpu.worker._Store__mirror
    page = mirror.memory.caches["layers.0.attn"][1]
    before = page.clone()
    assert before.any()
    for move in mirror._moves["save"]["layers.0.attn"]:
        move(blocks=[1])
        assert page.equal(before)


def test_cached_blocks_that_no_request_holds_can_be_saved(server):
    cpu = server(**PLAIN)
    ask(cpu, 140)
    cpu.worker.saves = "at-once"
    cpu.scheduler.connector.save_from_the_pool([1, 2], 128)
    cpu.step()
    assert holds_plain_rows(128)


@pytest.mark.parametrize("loads", ["at-once", "later"])
def test_blocks_that_fail_to_load_are_computed_and_leave_no_nan(server, loads):
    ask(server(**GPU, saves="at-once"), 200)
    for name, at in HELD:
        HELD[name, at] *= torch.nan if at == 2 else 1
    cpu = server(**PLAIN, loads=loads, has=150, policy="recompute", saves="at-the-end")
    cpu.worker.errors, cpu.worker.is_slow = {3}, True  # so a later load's are named before its end
    request = cpu.submit(160, None)
    cpu.step()
    cpu.worker.is_slow = False
    vars(request).pop("wrong_reads", None)  # of a step whose output vLLM discards
    vars(request).pop("first_computed", None)
    assert is_right(finish(cpu, request), 128)
    assert not any(cache[3].isnan().any() for cache in cpu.caches.values())
    assert holds_plain_rows(160)


def test_a_load_that_fails_as_a_whole_is_not_converted(server):
    ask(server(**GPU, saves="at-once"), 200)
    cpu = server(**PLAIN, loads="later", has=128, policy="recompute")
    cpu.worker.failed = True
    assert is_right(ask(cpu, 200), 0)
    assert metrics(cpu)["kvpack_store_bytes_total load"] == 0


@pytest.mark.parametrize("hybrid", [GEMMA, MAMBA, GDN], ids=["window", "mamba", "gdn"])
@pytest.mark.parametrize(("first", "second"), [(GPU, PLAIN), (PLAIN, GPU)], ids=["to-cpu", "to-gpu"])
def test_a_hybrid_cache(server, hybrid, first, second):
    assert is_right(ask(server(**first, **hybrid, saves="later"), 300), 0)
    assert is_right(ask(server(**second, **hybrid, loads="later", has=300), 320), 300)


@pytest.mark.parametrize(
    "connector", [{}, {"connector": "MultiConnector", "module": None, "connectors": [CHILD]}]
)
def test_a_cpu_does_not_start_on_a_store_whose_layout_is_not_stated(server, connector):
    with pytest.raises(ValueError, match=r"ToyStore may hold a GPU's plain rows .* set kvpack_store_layout"):
        server(**connector)


def test_what_a_cpu_fleet_has_stored_still_opens(server):
    setting = {"kvpack_store_layout": "native"}
    ask(server(kvpack="off", saves="at-once"), 200)
    assert not holds_plain_rows(200)
    cpu = server(**setting, loads="later", has=128, saves="at-once")
    assert type(cpu.worker) is toy_store.ToyStore
    assert is_right(ask(cpu, 200), 128)
    ask(server(**GPU, saves="at-once"), 200)
    assert not is_right(ask(server(**setting, loads="later", has=128), 200), 128)


@pytest.mark.parametrize(("first", "second"), [(GPU, PLAIN), (PLAIN, GPU)], ids=["to-cpu", "to-gpu"])
def test_vllms_example_connector(server, tmp_path, first, second):
    files = {"connector": "ExampleConnector", "module": None, "shared_storage_path": str(tmp_path)}
    ask(server(**first, **files), 200)
    assert is_right(ask(server(**second, **files), 200), 192)


def test_what_nixl_brings_is_saved_plain_by_the_store_beside_it(node, server):
    common = {"kv_role": "kv_both", "kv_buffer_device": "cpu"}
    nixl = common | {"kv_connector": "NixlConnector"}
    store = CHILD | {"kv_connector_extra_config": {"saves": "at-once"}}
    source, cpu = (
        node(**GPU),
        server(connector="MultiConnector", module=None, connectors=[nixl, store], **PLAIN),
    )
    request = cpu.submit(200, prefill(source, 200, "plain"))
    run([], lambda: [source.step(), cpu.step()] and request.is_finished())
    assert is_right(request, 199)
    assert holds_plain_rows(200)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"registers": "by pinning"}, "ToyStore plain rows: it pins or copies the whole cache"),
        ({"registers": "by moving"}, "ToyStore plain rows: it moves the cache to memory of its own"),
        ({"connector": "OffloadingConnector"}, "OffloadingConnector plain rows: it reads blocks after vLLM"),
        ({"connector": "WithPeers"}, "WithPeers plain rows: its peers reach the cache themselves"),
    ],
    ids=["pins", "moves", "reads-late", "peers"],
)
def test_a_connector_that_reaches_the_cache_unseen_is_refused_by_name(server, options, cause):
    with pytest.raises(ValueError, match=cause):
        server(**PLAIN, **options)


def test_releasing_a_block_spares_the_next_when_heads_lie_outside_blocks():
    cache = torch.zeros(2, 8, 64, 128, dtype=torch.bfloat16).transpose(0, 1)
    memory = SparseCopy({"layer": cache}, num_blocks=8)
    mirror = memory.caches["layer"].fill_(1)
    memory.release([3])
    assert mirror.flatten(1).float().mean(dim=1).tolist() == [1, 1, 1, 0, 1, 1, 1, 1]
