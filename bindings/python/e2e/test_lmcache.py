"""A server with a GPU's plain rows and CPU servers share a real LMCache. `run lmcache` starts these."""

import uuid
from dataclasses import replace

import pytest
from client import answer_of, decode, prefill, prompt
from fleet import Spec
from lmcache_server import lmcache_server

GPU = Spec("prefill", "bf16", "strict", emulate="plain", store="lmcache", connector="")
# It has the GPU's attention, so that their answers are equal.
CPU = Spec("decode", "bf16", "strict", store="lmcache", attention="off")
NATIVE, NIXL_ONLY = (
    replace(CPU, store_layout="native", connector="", attention="on"),
    replace(GPU, store="", connector=CPU.connector),
)
PROMPT = prompt(300)


@pytest.fixture(scope="module")
def servers(fleet, tmp_path_factory):
    with lmcache_server(tmp_path_factory.mktemp("lmcache")):
        # Without prefix caches, a second request for a prompt must load it too.
        yield fleet(*(replace(spec, caches_prefixes=False) for spec in (GPU, CPU, NATIVE, NIXL_ONLY)))
        fleet.close()


def load(server, salt):
    hits = server.metric("external_prefix_cache_hits_total")
    answer = answer_of(decode(server, PROMPT, None, salt))
    server.wait_for_metric(hits + 256, "external_prefix_cache_hits_total")
    return answer


@pytest.mark.parametrize("order", [(0, 1), (1, 0)], ids=["to-cpu", "to-gpu"])
def test_one_stores_and_the_other_loads(servers, order):
    (first, second), salt = (servers[at] for at in order), uuid.uuid4().hex
    assert answer_of(decode(first, PROMPT, None, salt)).text.startswith("pineapple")
    answer = load(second, salt)
    assert answer.text.startswith("pineapple")
    assert answer == load(first, salt)
    assert "pineapple" not in load(servers[2], salt).text


def test_what_nixl_brought_to_the_cpu_is_stored_for_a_gpu(servers):
    (gpu, cpu, _, source), salt = servers, uuid.uuid4().hex
    assert answer_of(decode(cpu, PROMPT, prefill(source, PROMPT), salt)).text.startswith("pineapple")
    assert load(gpu, salt).text.startswith("pineapple")
    assert cpu.metric("kvpack_converted_requests_total") == 1
    assert cpu.metric("kvpack_store_bytes_total", direction="save") > 0


def test_a_native_store_works_among_cpus_and_poisons_a_gpu(servers):
    (gpu, _, native, _), salt = servers, uuid.uuid4().hex
    decode(native, PROMPT, None, salt)
    assert load(native, salt).text.startswith("pineapple")
    assert "pineapple" not in load(gpu, salt).text
