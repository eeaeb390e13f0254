"""A decoder serves only what its own model would have computed."""

import functools
import shutil
from types import SimpleNamespace

import pytest
import torch
from hand_offs import GPU, metrics
from prompts import PENGUIN, answers, send, ticket_for
from vllm.lora.worker_manager import WorkerLoRAManager
from vllm.v1.worker.gpu_worker import Worker
from weights import adapter, checkpoint, with_one_number_changed

from kvpack.vllm import model as models

NAMED = {"kvpack_checkpoint": "one name"}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256, "rope_theta": 1e4}
LONG_ROPE = {"rope_type": "longrope", "short_factor": [1.0] * 32, "long_factor": [2.0] * 32}
LONG_ROPE |= {"original_max_position_embeddings": 512, "rope_theta": 1e4}


@pytest.fixture
def server(node):
    return functools.partial(node, dims=(64,))


def outcome(source, decoder, **options):
    """Each call has a prompt of its own."""
    decoder.first_token = first = getattr(decoder, "first_token", 0) + 1
    ticket = ticket_for(source, PENGUIN, 100, first_token=first, **options)
    options |= {"lora_request": decoder.lora} if hasattr(decoder, "lora") else {}
    request = send(decoder, PENGUIN, 100, ticket, first_token=first, **options)
    (answer,) = answers([decoder, source], request)
    return "refused" if answer is None else "loaded" if request.loaded else "computed"


def exchanged(dim):
    matrix = checkpoint()["matrix"]
    return checkpoint(matrix=matrix.roll(4, dim))


@pytest.mark.parametrize(
    "weights",
    [with_one_number_changed(), exchanged(0), exchanged(1), checkpoint(odd=torch.zeros(2047).bfloat16()), {}],
    ids=["one-number", "rows", "columns", "odd-size", "unknown"],
)
def test_another_checkpoint_is_refused(server, log, weights):
    decoder = server()
    assert outcome(server(**GPU, weights=weights), decoder) == "refused"
    assert "give both the same kvpack_checkpoint" in log.text
    assert metrics(decoder)["kvpack_refused_requests_total model"] == 1


def test_two_gpus_are_compared_too(server):
    assert outcome(server(**GPU, weights=with_one_number_changed()), server(**GPU)) == "refused"


def test_unknown_weights_equal_no_others(server):
    assert outcome(server(**GPU, weights={}), server(weights={})) == "refused"


def test_the_same_checkpoint_is_taken_under_another_path_with_other_ranks(server, model, tmp_path):
    shutil.copytree(model, tmp_path / "copy")
    weights = dict(reversed(checkpoint().items()))
    weights["matrix"] = torch.cat([torch.zeros(1).bfloat16(), weights["matrix"].flatten()])[1:]  # unaligned
    overrides = {"max_position_embeddings": 4096, "eos_token_id": 7, "max_model_len": 999}
    source = server(model=str(tmp_path / "copy"), **GPU, weights=weights, ranks=2, hf_overrides=overrides)
    assert outcome(source, server()) == "loaded"


@pytest.mark.parametrize(
    ("theirs", "ours", "expected"),
    [(NAMED, NAMED, "loaded"), (NAMED, {}, "refused"), (NAMED, {"kvpack_checkpoint": "other"}, "refused")],
)
def test_checkpoints_are_paired_on_purpose_by_one_name_on_both(server, theirs, ours, expected):
    assert outcome(server(**GPU, **theirs, weights=with_one_number_changed()), server(**ours)) == expected


@pytest.mark.parametrize("named", [{}, NAMED], ids=["default", "paired"])
@pytest.mark.parametrize("rope", [YARN, {"rope_type": "default", "rope_theta": 1.1e4}], ids=["yarn", "theta"])
def test_another_rotary_table_is_refused_and_leaves_nothing_in_the_prefix_cache(server, log, rope, named):
    source, decoder = server(**GPU, **named, hf_overrides={"rope_parameters": rope}), server(**named)
    assert outcome(source, decoder) == "refused"
    assert "its keys are turned by another rotary table" in log.text
    again = send(decoder, PENGUIN, 100, first_token=1)
    answers([decoder], again)
    assert again.loaded == 0


def test_longrope_may_use_the_other_half_of_its_table(server, monkeypatch):
    def start(max_model_len, **options):
        monkeypatch.setattr("vllm.model_executor.layers.rotary_embedding._ROPE_DICT", {})
        return server(**options, hf_overrides={"rope_parameters": LONG_ROPE}, max_model_len=max_model_len)

    decoder = start(1024)
    assert [outcome(start(limit, **GPU), decoder) for limit in (900, 512)] == ["loaded", "refused"]


@pytest.mark.parametrize(("key", "own"), [("rms_norm_eps", 1e-6), ("a_new_key", None)])
def test_another_override_is_refused(server, log, key, own):
    assert outcome(server(**GPU, hf_overrides={key: 0.1}), server()) == "refused"
    assert f"its model's {key} is 0.1, not {own}" in log.text


def test_an_update_of_the_decoder_is_noticed_at_once(server):
    source, decoder = server(**GPU), server()
    assert outcome(source, decoder) == "loaded"
    decoder.model.load_weights([("matrix", with_one_number_changed()["matrix"])])
    assert outcome(source, decoder) == "refused"
    assert outcome(server(**GPU, weights=with_one_number_changed()), decoder) == "loaded"


def test_an_update_of_the_prefill_server_is_noticed_at_once(server):
    source, decoder = server(**GPU), server()
    assert outcome(source, decoder) == "loaded"
    source.model.load_weights(with_one_number_changed().items())
    assert [outcome(source, decoder) for _ in range(2)] == ["computed", "refused"]
    decoder.model.load_weights(with_one_number_changed().items())
    assert outcome(source, decoder) == "loaded"


def test_what_old_weights_left_in_the_prefix_cache_is_not_handed_off(server):
    source = server(**GPU)
    answers([source], send(source, PENGUIN, 200))
    source.model.load_weights(with_one_number_changed().items())
    source.step()
    answers([source], again := send(source, PENGUIN, 200))
    assert again.loaded == 0


def test_nor_is_what_a_running_prefill_builds_on_them(server):
    source = server(**GPU, chunk=64)
    running = send(source, PENGUIN, 400)
    source.step()
    source.model.load_weights(with_one_number_changed().items())
    answers([source], running)
    answers([source], send(source, PENGUIN, 129))  # which computes the prompt's start again
    answers([source], again := send(source, PENGUIN, 400))
    assert again.loaded == 128


def test_a_sparse_update_does_not_hide_the_one_before(server):
    source, decoder = server(**GPU), server()
    first, second = (torch.full((300, 64), torch.nan).index_fill(0, torch.tensor(row), 1) for row in (1, 2))
    source.model.load_weights([("matrix", first), ("matrix", second)])
    decoder.model.load_weights([("matrix", second)])
    source.step()
    assert outcome(source, decoder) == "refused"


@pytest.mark.parametrize(
    ("info", "expected"),
    [({"names": ["norm"]}, "loaded"), ({"names": ["norm", "matrix"]}, "refused"), ({}, "refused")],
    ids=["all-seen", "one-unseen", "unnamed"],
)
def test_an_update_that_passes_load_weights_by_leaves_the_weights_unknown(
    server, monkeypatch, info, expected
):
    def update(*_):
        decoder.model.load_weights([("norm", checkpoint()["norm"])])

    monkeypatch.setattr(Worker, "update_weights", update)
    source, decoder = server(**GPU), server()
    Worker.update_weights(SimpleNamespace(vllm_config=decoder.scheduler.vllm_config), info)
    assert outcome(source, decoder) == expected


@pytest.mark.parametrize(("loads", "expected"), [(1, "loaded"), (0, "refused")], ids=["seen", "unseen"])
def test_an_update_without_names_is_of_the_last_ones(server, monkeypatch, loads, expected):
    def update(_, info):
        decoder.model.load_weights([("norm", checkpoint()["norm"])] * (len(info["names"]) or loads))

    monkeypatch.setattr(Worker, "update_weights", update)
    source, decoder = server(**GPU), server()
    for names in (["norm"], []):
        Worker.update_weights(SimpleNamespace(vllm_config=decoder.scheduler.vllm_config), {"names": names})
    assert outcome(source, decoder) == expected


@pytest.mark.parametrize(
    ("method", "options", "expected"),
    [
        ("sleep", {}, "loaded"),
        ("sleep", {"level": 2}, "refused"),
        ("reset_weights", {}, "refused"),
        ("finish_weight_update", {}, "loaded"),
    ],
)
def test_discarded_weights_are_unknown_until_a_reload(server, monkeypatch, method, options, expected):
    monkeypatch.setattr(Worker, method, lambda *_: None, raising=False)
    source, decoder = server(**GPU), server()
    getattr(Worker, method)(SimpleNamespace(vllm_config=decoder.scheduler.vllm_config), **options)
    assert outcome(source, decoder) == expected
    decoder.model.load_weights(checkpoint().items())
    assert outcome(source, decoder) == "loaded"


def test_so_are_those_of_an_update_that_fails_at_its_end(server, monkeypatch):
    monkeypatch.setattr(Worker, "finish_weight_update", lambda _: 1 / 0)
    source, decoder = server(**GPU), server()
    with pytest.raises(ZeroDivisionError):
        Worker.finish_weight_update(SimpleNamespace(vllm_config=decoder.scheduler.vllm_config))
    assert outcome(source, decoder) == "refused"


def test_and_those_of_a_reload_in_a_kernels_own_format(server, monkeypatch):
    monkeypatch.setattr(Worker, "reload_weights", lambda *_, **__: None)
    source, decoder = server(**GPU), server()
    Worker.reload_weights(
        SimpleNamespace(vllm_config=decoder.scheduler.vllm_config), is_checkpoint_format=False
    )
    assert outcome(source, decoder) == "refused"


def load(node, request):
    """As a worker does when it is given an adapter, or first runs it."""
    assert WorkerLoRAManager._load_adapter.without_kvpack
    manager = SimpleNamespace(_adapter_manager=SimpleNamespace(model=node.model))
    manager.list_adapters = lambda: {request.lora_int_id}
    models._load_adapter(lambda *_: None, manager, request)
    return request


@pytest.mark.parametrize("is_loaded", [True, False], ids=["loaded", "on-disk"])
@pytest.mark.parametrize(("seed", "expected"), [(0, "loaded"), (1, "refused")], ids=["same", "other"])
def test_one_adapters_name_must_have_the_same_weights(server, log, tmp_path, is_loaded, seed, expected):
    source, decoder = server(**GPU, **NAMED), server(**NAMED)
    decoder.lora = adapter(tmp_path / "ours", seed, number=7)
    if is_loaded:
        load(decoder, decoder.lora)
    assert outcome(source, decoder, lora_request=load(source, adapter(tmp_path / "theirs", 0))) == expected
    assert ("its LoRA adapter 'adapter' has other weights" in log.text) == (expected == "refused")


def test_an_adapter_counts_as_it_was_loaded_and_again_when_it_is_reloaded(server, tmp_path):
    source, decoder = server(**GPU), server()
    theirs, decoder.lora = load(source, adapter(tmp_path, 0)), load(decoder, adapter(tmp_path, 0))
    adapter(tmp_path, 1)
    assert outcome(source, decoder, lora_request=theirs) == "loaded"
    load(source, theirs)
    assert [outcome(source, decoder, lora_request=theirs) for _ in range(2)] == ["computed", "refused"]
    load(decoder, decoder.lora)
    assert outcome(source, decoder, lora_request=theirs) == "loaded"


def test_an_adapter_with_other_scalings_is_refused(server, tmp_path):
    source, decoder = server(**GPU), server()
    decoder.lora, theirs = (
        adapter(tmp_path / "ours", 0),
        adapter(tmp_path / "theirs", 0, alpha_pattern={"v": 1}),
    )
    assert outcome(source, decoder, lora_request=load(source, theirs)) == "refused"


@pytest.mark.parametrize("name", ["other", None])
def test_a_ticket_for_another_adapter_is_another_prompts(server, tmp_path, name):
    source, decoder = server(**GPU), server()
    decoder.lora = name and adapter(tmp_path, 0, name)
    assert outcome(source, decoder, lora_request=load(source, adapter(tmp_path, 0))) == "computed"
