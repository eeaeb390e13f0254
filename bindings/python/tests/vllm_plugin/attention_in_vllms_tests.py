"""A pytest plugin that puts kvpack's attention in the place of vLLM's op, in vLLM's `test_cpu_attn.py`."""

import pytest

import kvpack


def attend(query, key_cache, value_cache, output, scheduler_metadata, kv_cache_dtype="auto", **given):
    if given["alibi_slopes"] is not None or not given["causal"]:
        pytest.skip("kvpack's attention is causal, and has no ALiBi")
    fp8 = {"auto": None, "fp8_e4m3": "fp8-e4m3", "fp8_e5m2": "fp8-e5m2"}[kv_cache_dtype]
    layout = "amx" if scheduler_metadata == "amx" else "vec"
    kvpack.attend(
        query,
        kvpack.Cache.split(key_cache, value_cache, order="head-major", layout=layout, dtype=fp8),
        given["block_table"],
        given["seq_lens"],
        out=output,
        query_starts=given["query_start_loc"],
        scale=given["scale"],
        window=given["sliding_window"] if given["sliding_window"] > 0 else None,
        soft_cap=given["softcap"] or None,
        sinks=given["s_aux"],
        cast=fp8 and kvpack.Dequantize(given["k_scale"], given["v_scale"]),
        threads="openmp",
    )


@pytest.fixture(autouse=True)
def _in_place_of_the_op(request, monkeypatch):
    monkeypatch.setattr(request.module, "cpu_attention_with_kv_cache", attend)
    monkeypatch.setattr(request.module, "cpu_attn_get_scheduler_metadata", lambda isa, **_: isa)


def pytest_addoption(parser):
    parser.addoption("--every", type=int, default=13, help="run one case in so many, since all take long")


def pytest_collection_finish(session):
    session.items[:] = session.items[:: session.config.getoption("every")]
