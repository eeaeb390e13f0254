"""Reads and extends NIXL's handshake."""

import itertools
import math
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

import msgspec
import zmq

from .._handoff.sides import CPU_BACKEND, Form, Refusal, Server, Side
from .names import SideChannel

# A decoder without kvpack would pack such blocks again, but it cannot take an order that it does not know.
_PACKED_MARK = ", packed by kvpack_send_layout for decoders that run kvpack"
_BY_LAYER = ("layers", "backends", "states")
_Side = TypeVar("_Side", bound=Side)


def announce(
    payload: Any,
    own: Side,
    packed_on_the_way: dict[str, Form],
    describe_buffer: Callable[[str], object] | None,
) -> None:
    """vLLM skips fields that it does not know, so a peer without kvpack is not disturbed."""
    agent = msgspec.msgpack.decode(payload.agent_metadata_bytes)
    agent |= {
        f"kvpack_{name}": getattr(own, name)
        for name in ("dtypes", "device", "tensor_ranks", "converts", *_BY_LAYER)
    }
    if describe_buffer:
        agent["kvpack_buffer"] = describe_buffer(agent["engine_id"])
    if packed_on_the_way:
        agent["kvpack_layers"] = packed_on_the_way
        agent["kv_cache_layout"] = agent["kv_cache_layout"].removesuffix(_PACKED_MARK) + _PACKED_MARK
    payload.agent_metadata_bytes = msgspec.msgpack.encode(agent)


def disguised(agent: Any, own: Server, converts: bool) -> Any:
    """Shows vLLM an admitted peer in such a way that it does nothing to the blocks that kvpack will do."""
    if getattr(agent, "kv_cache_layout", "").endswith(_PACKED_MARK):
        agent.kv_cache_layout = agent.kv_cache_layout.removesuffix(_PACKED_MARK)
        agent.attn_backend_name = CPU_BACKEND
    if converts and own.layers:
        agent.attn_backend_name = own.backend
    if converts and own.pairs_blocks and not own.states:  # `Pairing` has expanded the peer's ids
        if hasattr(agent, "physical_blocks_per_group"):  # from 0.36
            agent.physical_blocks_per_group = [1] * len(agent.physical_blocks_per_group)
        else:
            agent.physical_blocks_per_logical_kv_block = 1
    return agent


def decode(payload: Any) -> dict[str, Any]:
    """A payload's own fields and its agent's, from vLLM's object or from the bytes that a peer sends."""
    outer = msgspec.msgpack.decode(payload if isinstance(payload, bytes) else msgspec.msgpack.encode(payload))
    return {**outer, **msgspec.msgpack.decode(outer["agent_metadata_bytes"])}


def with_vllms_fields(side: _Side, fields: dict[str, Any]) -> _Side:
    """Only the backend's name must be there."""
    group_of = fields.get("layer_group_ids", {})  # from 0.34, before which the groups had to be alike
    # From 0.36 each layer lists views of its page as (offset, shape, strides), and attention's has no name.
    states = {name: views for name, views in fields.get("layer_meta_tensors", {}).items() if "" not in views}
    parts, state_groups = Counter[str](), set(map(group_of.get, states))
    for name, (_, shape, _) in next(iter(states.values()), {}).items():
        parts[name.partition("/")[0]] += math.prod(shape[1:])
    counts = [n for at, n in enumerate(fields.get("physical_blocks_per_group", ())) if at not in state_groups]
    count = fields.get("physical_blocks_per_logical_kv_block")  # up to 0.35, as is `ssm_sizes`
    return replace(
        side,
        backend=fields["attn_backend_name"],
        compatibility_hash=fields.get("compatibility_hash"),
        in_gpu_memory="VRAM" in memory if (memory := fields.get("region_mem_types")) else None,
        block_size=fields.get("block_size", 0),
        blocks_per_id=frozenset([count] if count else counts),
        group_of=group_of,
        joins_any_ranks="layer_meta_tensors" in fields,
        state_bytes=tuple(fields.get("ssm_sizes", parts.values())),
    )


def with_kvpacks_fields(peer: Side, ranks: list[dict[str, Any]]) -> Side:
    added: dict[str, Any] = {key: {} for key in _BY_LAYER}
    for rank, key in itertools.product(ranks, _BY_LAYER):
        for name, value in rank.get(f"kvpack_{key}", {}).items():
            if added[key].setdefault(name, value) != value:
                raise Refusal(peer, "layout", f"its ranks differ in how they hold {name}", "use like hosts")
    added["layers"] = {name: Form(*form[:2]) for name, form in added["layers"].items()}
    is_packed = ranks[0].get("kv_cache_layout", "").endswith(_PACKED_MARK)
    if (is_packed or CPU_BACKEND in added["backends"].values()) and not added["layers"]:
        raise Refusal(peer, "layout", "they are packed, but it does not say how", "restart it")
    dtypes, added["device"] = ranks[0].get("kvpack_dtypes"), str(ranks[0].get("kvpack_device", ""))
    added["stated_ranks"] = int(ranks[0].get("kvpack_tensor_ranks", 0))
    added["converts"] = ranks[0].get("kvpack_converts") is True
    added["shared_buffers"] = tuple(rank.get("kvpack_buffer") for rank in ranks)
    return replace(peer, runs_kvpack=bool(dtypes), dtypes=dtypes and (dtypes[0], dtypes[1]), **added)


def ask(host: str, port: int, stages: int, ranks: int) -> list[bytes]:
    """Fetches a peer's payloads, of which vLLM would drop the hash and kvpack's fields."""
    with zmq.Context() as context, context.socket(zmq.REQ) as socket:
        socket.ipv6, socket.linger, socket.rcvtimeo, payloads = ":" in host, 0, 5000, []
        socket.connect(f"tcp://[{host}]:{port}" if ":" in host else f"tcp://{host}:{port}")
        for rank in itertools.product(range(stages), range(ranks)):
            socket.send(msgspec.msgpack.encode((SideChannel.of().GET_META_MSG, *rank)))
            payloads.append(socket.recv_multipart()[0])
        return payloads
