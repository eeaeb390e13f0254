"""A real GPU prefills, and a CPU decodes. `run gpu` starts these.

Where stock vLLM is right, the logprobs must equal its own. Elsewhere they must be close to those of the GPU
alone, and the same hand-off without kvpack's conversion must not be.
"""

import json
import statistics
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
from client import ask, decode, hand_off, post, prefill, push
from fleet import GPU_PYTHON, MAX_RUNNING, Spec, on_a_gpu, through_nixl
from models import WINDOW, YARN, random_prompt

# In nats. The devices round differently, and in fp8 a GPU quantises its queries too.
TOLERANCE, FP8_TOLERANCE = 0.15, 0.4
MAMBA_TOLERANCE = 0.06  # that model depends less on its attention
HAS_AMX = torch.cpu._is_amx_tile_supported()
servers = pytest.mark.servers
needs_a_gpu = pytest.mark.skipif(not GPU_PYTHON, reason="the stand-in has no GPU memory")


def pair(dtype, kvpack="on", **options):
    options = {"model": "dense", "chunk": 1024} | options
    return on_a_gpu(dtype, kvpack, **options), through_nixl(Spec("decode", dtype, kvpack, **options))


GPU, DECODER = pair("bf16")
STOCK = pair("bf16", "off")
IN_VRAM = replace(GPU, buffer="cuda")
GDN = pair("bf16", model="gdn")


@pytest.fixture(scope="module", autouse=True)
def _all_start_at_once(request, fleet):
    """As far as memory allows, since starting takes far longer than any scenario."""
    marks = (mark for item in request.session.items for mark in item.iter_markers("servers"))
    fleet.start(*[*dict.fromkeys(spec for mark in marks for spec in mark.args)][:MAX_RUNNING])


@pytest.fixture
def started(request, fleet):
    return fleet(*request.node.get_closest_marker("servers").args)


def likeliest(server, prompt, ticket=None, salt=None):
    """At each of four steps, the logprobs of the likeliest tokens."""
    reply = decode(server, prompt, ticket, salt, max_tokens=4, logprobs=20)
    assert reply.ok, reply.text
    return reply.json()["choices"][0]["logprobs"]["top_logprobs"]


def distance(expected, found):
    """The mean error over the five likeliest tokens, at the worst step before the two choose differently."""
    errors = []
    for theirs, ours in zip(expected, found, strict=True):
        best = sorted(theirs, key=theirs.get, reverse=True)[:5]
        errors.append(
            statistics.mean(abs(theirs[each] - ours.get(each, min(ours.values()))) for each in best)
        )
        if max(ours, key=ours.get) != best[0]:
            break
    return max(errors)


def from_the_gpus_own(gpu, decoder, prompt, salt=None):
    return distance(likeliest(gpu, prompt), likeliest(decoder, prompt, prefill(gpu, prompt, salt), salt))


def assert_tells_apart(right, wrong, tolerance=TOLERANCE):
    print(f"\nright: at most {max(right):.3f}; wrong: at least {min(wrong):.3f}; tolerance: {tolerance}")
    assert max(right) < tolerance < min(wrong)


def check_against_the_gpu(gpu, decoder, prompts, tolerance=TOLERANCE, skipping="attention"):
    """The last two prompts share a prefix."""
    converted = decoder.metric("kvpack_converted_requests_total") + len(prompts)
    salts = [None] * (len(prompts) - 2) + ["shared"] * 2
    right = [from_the_gpus_own(gpu, decoder, *each) for each in zip(prompts, salts, strict=True)]
    decoder.wait_for_metric(converted, "kvpack_converted_requests_total")
    decoder.wait_until(lambda: decoder.metric("prefix_cache_hits_total") > 0)
    with decoder.switched_on(f"skip-{skipping}"):
        wrong = [from_the_gpus_own(gpu, decoder, prompt) for prompt in prompts]
    assert_tells_apart(right, wrong, tolerance)


def check_against_stock_vllm(gpu, decoder, stock_gpu, stock_decoder, route):
    for prompt in map(random_prompt, (97, 256, 1500)):
        assert ask(gpu, decoder, prompt) == ask(stock_gpu, stock_decoder, prompt)
    assert f":{gpu.side_channel}: {route}" in decoder.log
    with decoder.switched_on("skip-attention"):
        is_packed = not route.startswith("plain")
        assert (ask(gpu, decoder, prompt) == ask(stock_gpu, stock_decoder, prompt)) == is_packed


def assert_fills_its_buffer(gpu, layout="plain"):
    assert f"fills the host buffer: layout {layout}, {'direct' if GPU_PYTHON else 'staged'}" in gpu.log
    assert "GiB, pinned." in gpu.log or not GPU_PYTHON


@servers(*pair("fp16"), *pair("fp16", "off"))
def test_fp16(started):
    check_against_stock_vllm(*started, route="plain of 64 tokens to vec of 64")
    assert_fills_its_buffer(started[0])


@pytest.mark.skipif(not HAS_AMX, reason="this CPU has no AMX")
@servers(GPU, DECODER, *STOCK)
def test_bf16_into_amx_attention(started):
    check_against_stock_vllm(*started, route="plain of 64 tokens to amx of 64")


@servers(replace(GPU, sends="amx" if HAS_AMX else "vec"), DECODER, *STOCK)
def test_packed_on_the_way(started):
    layout = started[0].spec.sends
    check_against_stock_vllm(*started, route=f"{layout} of 64 tokens to {layout} of 64")
    assert_fills_its_buffer(started[0], layout)


@needs_a_gpu
@servers(IN_VRAM, replace(DECODER, sees_gpu=True), *STOCK)
def test_gpu_memory(started):
    check_against_stock_vllm(*started, route="plain of 64 tokens to")


@needs_a_gpu
@servers(IN_VRAM, DECODER, GPU)
def test_gpu_memory_that_tcp_cannot_reach(started):
    in_vram, decoder, buffered = started
    assert [hand_off(in_vram, decoder, random_prompt(97)).status_code for _ in range(3)] == [500] * 3
    decoder.wait_until(lambda: decoder.metric("kvpack_refused_requests_total", reason="memory") == 3)
    assert decoder.log.count('put "kv_buffer_device": "cpu" in its --kv-transfer-config') == 1
    assert "NIXL transfer failure" not in decoder.log
    assert hand_off(buffered, decoder, random_prompt(97)).ok


@servers(replace(GPU, chunk=100), DECODER)
def test_concurrent_requests_whose_chunks_end_inside_blocks(started):
    def all_at_once():
        with ThreadPoolExecutor(32) as pool:
            prompts = [random_prompt(110 + 13 * seed, seed) for seed in range(32)]
            return list(pool.map(lambda prompt: from_the_gpus_own(*started, prompt), prompts))

    right = all_at_once()
    with started[1].switched_on("skip-attention"):
        assert_tells_apart(right, all_at_once())


def with_cuda_graphs(mode):
    graphs = {"cudagraph_mode": mode, "cudagraph_capture_sizes": [8, 128]}
    graphs |= {"mode": 0} if mode == "FULL" else {}  # only piecewise graphs need compiling
    gpu = replace(GPU, chunk=128, is_eager=False, flags=(f"--compilation-config={json.dumps(graphs)}",))
    return pytest.param(marks=[servers(gpu, DECODER), needs_a_gpu], id=mode)


@pytest.mark.parametrize((), [with_cuda_graphs(mode) for mode in ("FULL_AND_PIECEWISE", "FULL")])
def test_cuda_graphs(started):
    check_against_the_gpu(*started, list(map(random_prompt, (97, 300, 1500))))
    assert "Capturing CUDA graphs" in started[0].log


DEFAULT_SIZES = {"block_size": 0} if GPU_PYTHON else {"block_size": 32}


@servers(
    replace(GPU, **DEFAULT_SIZES),
    replace(DECODER, block_size=0),
    replace(STOCK[0], **DEFAULT_SIZES),
    replace(STOCK[1], block_size=0),
)
def test_vllms_default_block_sizes(started):
    check_against_stock_vllm(*started, route=f"plain of {started[0].spec.block_size or 16} tokens to")
    assert "of 128" in started[1].log


@pytest.mark.skipif(not torch.cpu._is_avx512_supported(), reason="vLLM's fp8 attention needs AVX-512")
@servers(*pair("fp8"))
def test_fp8(started):
    check_against_the_gpu(*started, list(map(random_prompt, (97, 300, 1500))), FP8_TOLERANCE)


@servers(*pair("bf16", model="window"))
def test_sliding_window(started):
    check_against_the_gpu(*started, list(map(random_prompt, (97, WINDOW + 63, 1300, 1500))))


# The stand-in runs vLLM's CPU prefill, which fails on the states that a prefix cache keeps.
@servers(replace(GPU, model="mamba", caches_prefixes=bool(GPU_PYTHON)), replace(DECODER, model="mamba"))
def test_mamba(started):
    check_against_the_gpu(*started, list(map(random_prompt, (97, 1025, 1500))), MAMBA_TOLERANCE)


PUSHES = {"connector": "NixlPushConnector"}


@servers(replace(GPU, **PUSHES), replace(DECODER, **PUSHES), *STOCK)
def test_pushed_transfers(started):
    for prompt in map(random_prompt, (97, 256, 1500)):
        assert push(*started[:2], prompt) == ask(*started[2:], prompt)


def back_to_the_gpu(model, buffer):
    gpu, cpu = pair("bf16", model=model)
    gpu = replace(gpu, role="decode", buffer=buffer, sends="plain" * (buffer == "cpu"))
    marks = [servers(replace(cpu, role="prefill", caches_prefixes=False), gpu)]
    return pytest.param(marks=marks + [needs_a_gpu] * (buffer == "cuda"), id=f"{model}-{buffer}")


@pytest.mark.parametrize(
    (), [back_to_the_gpu(model, at) for model in ("dense", "gdn") for at in ("cpu", "cuda")]
)
def test_a_cpus_blocks_go_back_to_the_gpu(started):
    cpu, gpu = started

    def distances():
        prompts = map(random_prompt, (97, 700, 1500))
        return [distance(likeliest(gpu, each), likeliest(gpu, each, prefill(cpu, each))) for each in prompts]

    right = distances()
    gpu.wait_for_metric(3, "kvpack_converted_requests_total")
    likeliest(gpu, random_prompt(1500, seed=1))  # or the blocks might still hold what they should
    with gpu.switched_on("skip-state" if gpu.spec.model == "gdn" else "skip-attention"):
        assert_tells_apart(right, distances())


CHAT = {"settings": (("bidirectional_kv_xfer", True),)}


@servers(replace(GPU, **CHAT), replace(DECODER, **CHAT))
def test_an_earlier_turn_is_read_back(started):
    gpu, cpu = started

    def second_turn(seed):
        """The GPU's own next token, and the CPU's four, each against the GPU alone."""
        first = random_prompt(600, seed)
        reply = post(
            cpu, first, max_tokens=70, return_token_ids=True, kv_transfer_params=prefill(gpu, first)
        ).json()
        chat = first + reply["choices"][0]["token_ids"] + random_prompt(30, seed + 1)
        reply = post(
            gpu, chat, max_tokens=1, logprobs=20, kv_transfer_params=reply["kv_transfer_params"]
        ).json()
        expected, found = likeliest(gpu, chat), reply["choices"][0]["logprobs"]["top_logprobs"]
        return distance(expected[:1], found), distance(
            expected, likeliest(cpu, chat, reply["kv_transfer_params"])
        )

    right = second_turn(seed=1)
    gpu.wait_for_metric(1, "kvpack_converted_requests_total")
    with gpu.switched_on("skip-attention"):
        assert_tells_apart(right, second_turn(seed=3))


@servers(
    STOCK[0], replace(GPU, model="dense-tuned"), replace(GPU, flags=(YARN,)), replace(DECODER, settings=())
)
def test_a_gpu_without_kvpack_or_with_another_model_is_refused(started):
    *gpus, decoder = started
    causes = "it does not run this release", "its weights are", "its keys are turned by another rotary table"
    for gpu, cause in zip(gpus, causes, strict=True):
        assert hand_off(gpu, decoder, random_prompt(97)).status_code == 500
        assert f":{gpu.side_channel}: {cause}" in decoder.log


def near_and_far(model, **of_the_gpu):
    gpu, decoder = pair("bf16", model=model)
    return pytest.param(
        marks=servers(replace(gpu, **of_the_gpu), replace(decoder, settings=()), decoder), id=model
    )


@pytest.mark.parametrize(
    (), [near_and_far("dense", block_size=32), near_and_far("window"), near_and_far("gdn")]
)
def test_shared_memory_gives_the_same_bits_as_nixl(started):
    gpu, near, far = started
    for length, salt in [(97, None), (1153, "near and far"), (1500, "near and far")]:
        assert ask(gpu, near, random_prompt(length), salt) == ask(gpu, far, random_prompt(length), salt)
    near.wait_for_metric(3, "kvpack_peer_requests_total", way="shared_memory")
    assert near.metric("prefix_cache_hits_total") > 0
    assert near.metric("nixl_bytes_transferred_count") == 0
    assert_fills_its_buffer(gpu)


@servers(*GDN, replace(GDN[1], kvpack="off"))
def test_gdn(started):
    gpu, decoder, stock = started
    # The third loads whole blocks, so the decoder's prefix cache keeps its state.
    prompts = list(map(random_prompt, (97, 700, 1153, 1500)))
    check_against_the_gpu(gpu, decoder, prompts, skipping="state")
    assert "recurrent state transposed" in decoder.log

    hits, longer = decoder.metric("prefix_cache_hits_total"), random_prompt(1156)
    from_the_prefix_cache = distance(likeliest(gpu, longer), likeliest(decoder, longer, salt="shared"))
    decoder.wait_until(lambda: decoder.metric("prefix_cache_hits_total") == hits + 1152)
    assert_tells_apart([from_the_prefix_cache], [from_the_gpus_own(gpu, stock, each) for each in prompts])
