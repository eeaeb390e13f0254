"""Each bug that kvpack works around, in stock vLLM and with the fix. A fix can go when its bug has."""

import contextlib
import inspect
import itertools
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import stand_in_device
import triton
import vllm
from caches import RELEASE, Chunks, Full, State, Window
from hand_offs import (
    BUFFERED,
    GEMMA,
    GPU,
    MAMBA,
    STOCK_CPU,
    STOCK_GPU,
    hand_off,
    is_plain,
    is_right,
    window_is_right,
)
from vllm.utils import jit_monitor

import kvpack
from kvpack.vllm import fixes


@pytest.fixture(autouse=True)
def _device():
    with stand_in_device.installed():
        yield


def test_each_fix_names_a_test_that_exists():
    tests = "".join(each.read_text() for each in Path(__file__).parent.glob("test_*.py"))
    named = re.findall(r"`(test_\w+)`", inspect.getsource(fixes))
    assert [f"def {name}(" in tests for name in named] == [True] * 5


STOCK_BUFFERED = BUFFERED | STOCK_GPU


def test_vllm_alone_loses_the_rest_of_a_block(node):
    source, decoder = node(**STOCK_BUFFERED, chunk=40), node(**STOCK_GPU)
    assert not is_plain(hand_off(source, decoder, "plain", 128), 128)


def test_a_host_buffer_without_kvpack_is_refused_however_its_chunks_fall(node, log):
    source, decoder = node(**STOCK_BUFFERED, chunk=40), node()
    assert [hand_off(source, decoder, "plain", num_tokens) for num_tokens in (30, 128)] == [None] * 2
    assert "it does not run this release of kvpack" in log.text


def test_every_chunk_is_saved_and_no_request_is_kept(node):
    source = node(**BUFFERED, chunk=40)
    assert is_right(hand_off(source, node(), "plain"))
    assert source.scheduler.connector.connector_scheduler._reqs_need_save == {}


@pytest.mark.parametrize("chunk", [None, 100])
def test_a_drafts_block_does_not_push_a_windows_first_out_of_the_buffer(node, chunk):
    layers = {"groups": [Window(tokens=128), Full()], "dims": (64,), "prefix_caching": False}
    window, _ = hand_off(node(**BUFFERED, **layers, lookahead=3, chunk=chunk), node(**layers), "plain", 510)
    assert window_is_right([window], 510, 510 - 128)


def test_a_step_saves_from_its_first_token_on_in_each_group(node):
    layers = {"groups": [Full(), Window(scale=2, tokens=1000), State()], "prefix_caching": False}
    source = node(**GPU, **layers, dims=(128,), chunk=100)
    source.scheduler.connector.connector_scheduler.use_host_buffer = True
    request, saved = source.submit(301, {"do_remote_decode": True}), []
    for _ in range(3):
        (transfer,) = source.scheduler.schedule().kv_connector_metadata.reqs_to_save.values()
        tables = source.scheduler.kv_cache_manager.get_block_ids(request.request_id)
        saved.append([sorted(map(a.index, b)) for a, b in zip(tables, transfer.local_block_ids, strict=True)])
    assert saved == [[[0, 1], [0], [0]], [[1, 2, 3], [0, 1], [0]], [[3, 4], [1, 2], [0]]]


def test_vllm_alone_copies_the_blocks_of_all_groups(node):
    source, copies = node(**STOCK_BUFFERED, **GEMMA), []
    source.worker.set_host_xfer_buffer_ops(
        lambda layers, _, ids, *rest: copies.extend(itertools.product(layers, ids))
    )
    source.prefill(64, lambda *_: None)
    assert len(set(copies)) == 9 * 3  # each of nine layers has only one of the three blocks


@pytest.mark.skipif(RELEASE >= (0, 36), reason="this vLLM knows that its buffer has no padding")
def test_vllm_alone_cannot_start_with_a_padded_state_and_a_host_buffer(node):
    with pytest.raises(Exception, match="NIXL_ERR_NOT_FOUND"):
        node(**STOCK_BUFFERED, **MAMBA)


def test_vllm_alone_loses_the_start_of_a_window(node):
    source, decoder = (node(**STOCK_CPU, groups=[Window(), Full()], dims=(64,)) for _ in range(2))
    for num_tokens, is_whole in [(212, True), (213, False)]:
        window, _ = hand_off(source, decoder, "native", num_tokens)
        assert window[(num_tokens - 150) // 64].isfinite().all() == is_whole
        decoder.scheduler.reset_prefix_cache()


@pytest.mark.parametrize(
    ("group", "block_size", "num_tokens", "first_token"),
    [(Window(), 64, 213, 63), (Window(), 64, 277, 127), (Window(), 16, 229, 79), (Chunks(), 64, 512, 256)],
)
def test_the_last_tokens_window_may_start_at_a_blocks_end(node, group, block_size, num_tokens, first_token):
    layers = {"groups": [group, Full()], "dims": (64,), "prefix_caching": False}
    source = node(**GPU, **layers, block_size=block_size)
    window, full = hand_off(source, node(**layers), "plain", num_tokens)
    assert window_is_right([window], num_tokens - 1, first_token)
    assert is_right([full], num_tokens - 1)


def test_a_prompt_whose_logprobs_are_wanted_keeps_its_last_token(node):
    source = node(**GPU, groups=[Window(), Full()], dims=(64,))
    request = source.submit(213, {"do_remote_decode": True}, sampling={"prompt_logprobs": 1})
    assert request.num_prompt_tokens == 213


@pytest.fixture
def monitored(monkeypatch):
    """vLLM's own monitor. Without a GPU nothing is compiled, so each copy tells Triton's hook that it was."""

    def compiling(*args, **kwargs):
        if hook := triton.knobs.runtime.jit_post_compile_hook:
            hook(fn=SimpleNamespace(name="move"))
        return convert(*args, **kwargs)

    convert = kvpack.convert
    monkeypatch.setattr(kvpack, "convert", compiling)
    monkeypatch.setattr(jit_monitor, "HAS_TRITON", True)
    monkeypatch.setattr(jit_monitor, "_mode", "error")
    with triton.knobs.runtime.scope():
        jit_monitor._setup_triton_jit_hook()
        yield


@pytest.mark.skipif(RELEASE < (0, 34), reason="this vLLM makes its connector before it warms up")
def test_vllm_alone_takes_startup_for_inference(node, monitored, monkeypatch):
    # A CUDA worker cannot run here, so the order of its steps is read from vLLM's source.
    def body(path, function):
        source = (Path(vllm.__file__).parent / "v1" / path).read_text()
        return re.findall(rf"def _?{function}\(.*?(?=\n(?:    )?def |\Z)", source, re.DOTALL)[-1]

    startup = body("engine/core.py", "initialize_kv_caches")
    assert startup.index("compile_or_warm_up_model(") < startup.index("extend_kv_cache(")
    assert "activate_jit_monitor()" in body("worker/gpu_worker.py", "compile_or_warm_up_model")
    assert "ensure_kv_transfer_initialized(" in body("worker/extensible_kv_cache.py", "extend_kv_cache")
    monkeypatch.setattr("kvpack.vllm.fixes.compiling_unwatched", contextlib.nullcontext)
    with pytest.raises(RuntimeError, match="JIT compilation during inference"):
        node(**BUFFERED)


def test_the_monitor_sleeps_only_while_the_kernel_is_compiled(node, monitored, log):
    node(**BUFFERED)
    assert "fills the host buffer" in log.text
    with pytest.raises(RuntimeError, match="during inference"):
        kvpack.convert()
