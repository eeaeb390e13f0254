"""Reads and extends NIXL's handshake."""

import builtins
import itertools
import math
from collections import Counter
from dataclasses import replace
from types import FunctionType, SimpleNamespace
from typing import Any

import msgspec
import vllm
import zmq

from .._handoff.sides import CPU_BACKEND, Form, Refusal, Server, Side
from .names import Hash, SideChannel

# A decoder without kvpack would pack such blocks again, but it cannot take an order that it does not know.
_PACKED_MARK = ", packed by kvpack_send_layout for decoders that run kvpack"
_BY_LAYER = ("layers", "backends", "states")
_MODEL_DTYPES = ("torch.bfloat16", "torch.float16", "torch.float32")
_KV_CACHE_DTYPES = ("auto", "bfloat16", "float16", "fp8", "fp8_e4m3", "fp8_e5m2")


def announce(payload: Any, own: Side, packed_on_the_way: dict[str, Form]) -> None:
    """vLLM skips fields that it does not know, so a peer without kvpack is not disturbed."""
    agent = msgspec.msgpack.decode(payload.agent_metadata_bytes)
    agent |= {f"kvpack_{name}": getattr(own, name) for name in ("dtypes", *_BY_LAYER)}
    if packed_on_the_way:
        agent["kvpack_layers"] = packed_on_the_way
        agent["kv_cache_layout"] = agent["kv_cache_layout"].removesuffix(_PACKED_MARK) + _PACKED_MARK
    payload.agent_metadata_bytes = msgspec.msgpack.encode(agent)


def disguise(agent: Any, own: Side, converts: bool) -> None:
    """Shows vLLM an admitted peer in such a way that it does nothing to the blocks that kvpack will do."""
    if getattr(agent, "kv_cache_layout", "").endswith(_PACKED_MARK):
        agent.kv_cache_layout = agent.kv_cache_layout.removesuffix(_PACKED_MARK)
        agent.attn_backend_name = CPU_BACKEND
    if converts:
        agent.attn_backend_name = own.backend
    if converts and not own.states:  # `Pairing` has expanded the peer's ids
        if hasattr(agent, "physical_blocks_per_group"):  # from 0.36
            agent.physical_blocks_per_group = [1] * len(agent.physical_blocks_per_group)
        else:
            agent.physical_blocks_per_logical_kv_block = 1


def read_fields(payload: bytes) -> dict[str, Any]:
    """As a `Side` names them. Only the backend's name must be there."""
    outer = msgspec.msgpack.decode(payload)
    agent = msgspec.msgpack.decode(outer["agent_metadata_bytes"])
    group_of = agent.get("layer_group_ids", {})  # from 0.34, before which the groups had to be alike
    if count := agent.get("physical_blocks_per_logical_kv_block"):  # up to 0.35
        per_id, state_bytes = frozenset([count]), tuple(agent.get("ssm_sizes", ()))
    else:  # each layer lists views of its page, as (offset, shape, strides), and attention's has no name
        states = {
            name: views for name, views in agent.get("layer_meta_tensors", {}).items() if "" not in views
        }
        parts, of_states = Counter[str](), {group_of.get(name) for name in states}
        for name, (_, shape, _) in next(iter(states.values()), {}).items():
            parts[name.partition("/")[0]] += math.prod(shape[1:])
        counts = enumerate(agent.get("physical_blocks_per_group", ()))
        per_id, state_bytes = (
            frozenset(n for group, n in counts if group not in of_states),
            (*parts.values(),),
        )
    return {
        "backend": agent["attn_backend_name"],
        "compatibility_hash": outer.get("compatibility_hash"),
        "in_gpu_memory": "VRAM" in memory if (memory := agent.get("region_mem_types")) else None,
        "block_size": agent.get("block_size"),
        "blocks_per_id": per_id or None,
        "group_of": group_of,
        "state_bytes": state_bytes,
    }


def read_peer(peer: Side, payloads: list[bytes]) -> Side:
    """Adds what the payloads of all its ranks say."""
    ranks = [
        msgspec.msgpack.decode(msgspec.msgpack.decode(each)["agent_metadata_bytes"]) for each in payloads
    ]
    added: dict[str, Any] = {key: {} for key in _BY_LAYER}
    for rank, key in itertools.product(ranks, _BY_LAYER):
        for name, value in rank.get(f"kvpack_{key}", {}).items():
            if added[key].setdefault(name, value) != value:
                raise Refusal(peer, "layout", f"its ranks differ in how they hold {name}", "use like hosts")
    added["layers"] = {name: Form(*form[:2]) for name, form in added["layers"].items()}
    is_packed = ranks[0].get("kv_cache_layout", "").endswith(_PACKED_MARK)
    if (is_packed or CPU_BACKEND in added["backends"].values()) and not added["layers"]:
        raise Refusal(peer, "layout", "they are packed, but it does not say how", "restart it")
    if dtypes := ranks[0].get("kvpack_dtypes"):
        added |= {"runs_kvpack": True, "dtypes": (dtypes[0], dtypes[1])}
    return replace(peer, **read_fields(payloads[0]), **added)


def ask(host: str, port: int, stages: int, ranks: int) -> list[bytes]:
    """Fetches a peer's payloads, of which vLLM would drop the hash and kvpack's fields."""
    with zmq.Context() as context, context.socket(zmq.REQ) as socket:
        socket.ipv6, socket.linger, socket.rcvtimeo, payloads = ":" in host, 0, 5000, []
        socket.connect(f"tcp://[{host}]:{port}" if ":" in host else f"tcp://{host}:{port}")
        for rank in itertools.product(range(stages), range(ranks)):
            socket.send(msgspec.msgpack.encode((SideChannel.of().GET_META_MSG, *rank)))
            payloads.append(socket.recv_multipart()[0])
        return payloads


class Unhasher:
    """Finds the version and dtypes with which this server would have a peer's compatibility hash.

    A GPU peer needs vLLM's check of that hash turned off, and nothing else tells fp16 from bf16.
    """

    def __init__(self, vllm_config: object, own: Server, backends: set[str]) -> None:
        from vllm.config.utils import hash_factors

        def import_for_copy(name: str, *args: Any) -> Any:
            return (
                SimpleNamespace(hash_factors=dict)
                if name == hash_factors.__module__
                else __import__(name, *args)
            )

        # A private copy of vLLM's function, which gives what it would hash. vLLM's own is left as it is.
        stock = Hash.of().compute_nixl_compatibility_hash
        scope = stock.__globals__ | {"__builtins__": vars(builtins) | {"__import__": import_for_copy}}
        copy = FunctionType(stock.__code__, scope, argdefs=stock.__defaults__)
        self._factors = copy(vllm_config, own.backend, "push" if own.settings.pushes else "pull")
        self._hash, self._backends = hash_factors, backends
        is_known = {"dtype", "cache_dtype"} <= self._factors.keys()
        if (
            not is_known
            or not self.complete(Side(compatibility_hash=own.compatibility_hash), own.dtypes).dtypes
        ):
            raise LookupError("vLLM's compatibility hash is not made as kvpack knows it")

    def complete(self, peer: Side, *likely: tuple[str, str]) -> Side:
        # A CPU build's version has a suffix, such as `+cpu`, that the GPU build on PyPI lacks.
        versions = {vllm.__version__, vllm.__version__.partition("+")[0]}
        # From 0.36 the hash has the first attention layer's backend, which a hybrid's handshake may lack.
        backends = {peer.backend, *self._backends}
        dtypes = likely or itertools.product(_MODEL_DTYPES, _KV_CACHE_DTYPES)
        for version, backend, pair, is_hybrid in itertools.product(versions, backends, dtypes, (True, False)):
            guess = {"vllm_version": version, "attn_backend_name": backend, "is_hma_enabled": is_hybrid}
            if (
                self._hash(self._factors | guess | {"dtype": pair[0], "cache_dtype": pair[1]})
                == peer.compatibility_hash
            ):
                return replace(peer, dtypes=pair, is_cpu=version.endswith("+cpu"))
        return peer
