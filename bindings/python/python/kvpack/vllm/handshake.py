"""Adds kvpack's announcement to NIXL's handshake, and reads a peer's."""

import dataclasses
from typing import Any

import msgspec
import zmq
from vllm.distributed.kv_transfer.kv_connector.v1.nixl.metadata import GET_META_MSG

import kvpack

from .formats import Announcement, Peer, Refusal

TIMEOUT_SECONDS = 5.0
# vLLM refuses a peer whose hash or order it does not know, and quotes it.
MARK = " (only a server with the same kvpack can take these blocks)"
_RECURRENT_BACKENDS = ("GDN", "LINEAR", "MAMBA", "SHORT_CONV")


def announce(payload: Any, own: Announcement) -> None:
    """vLLM skips fields that it does not know, so a GPU without kvpack is not disturbed."""
    agent = msgspec.msgpack.decode(payload.agent_metadata_bytes)
    fields = {each.name: getattr(own, each.name) for each in dataclasses.fields(Announcement)}
    agent["kvpack"] = {"version": Announcement.VERSION, **fields}
    if own.is_cpu or own.packed_layouts:
        payload.compatibility_hash = payload.compatibility_hash.removesuffix(MARK) + MARK
        if not own.pushes:  # a pusher refuses such a peer itself
            agent["kv_cache_layout"] = agent["kv_cache_layout"].removesuffix(MARK) + MARK
    payload.agent_metadata_bytes = msgspec.msgpack.encode(agent)


def decode(payload: Any) -> dict[str, Any]:
    """A payload's own fields and its agent's, from vLLM's object or from the bytes that a peer sends."""
    outer = msgspec.msgpack.decode(payload if isinstance(payload, bytes) else msgspec.msgpack.encode(payload))
    return {**outer, **msgspec.msgpack.decode(outer["agent_metadata_bytes"])}


def is_announced(fields: dict[str, Any]) -> bool:
    return bool(fields.get("kvpack", {}).get("version") == Announcement.VERSION)


def connect(socket: Any, host: object, port: object) -> None:
    socket.linger, socket.ipv6 = 0, ":" in str(host)
    socket.connect(f"tcp://[{host}]:{port}" if socket.ipv6 else f"tcp://{host}:{port}")


def meet(host: str, port: int, stages: int, ranks: int, gpu_hash: str | None) -> Peer | None:
    """None leaves a GPU without kvpack to vLLM. `gpu_hash` is this server's, unless it is a CPU."""

    def ask(stage: int, rank: int) -> dict[str, Any]:
        """vLLM will fetch the same payloads, but drop the hash and kvpack's field."""
        with zmq.Context() as context, context.socket(zmq.REQ) as socket:
            socket.rcvtimeo = int(1000 * TIMEOUT_SECONDS)
            connect(socket, host, port)
            socket.send(msgspec.msgpack.encode((GET_META_MSG, stage, rank)))
            return decode(socket.recv_multipart()[0])

    first, address = ask(0, 0), f"{host}:{port}"
    in_gpu = "VRAM" in (first.get("region_mem_types") or ())
    # A hybrid's hash may name a backend that a CPU runs too, but only a GPU sends from its own memory.
    may_be_cpu = first["attn_backend_name"].startswith(_RECURRENT_BACKENDS) and not in_gpu
    if first["compatibility_hash"] == gpu_hash and not (is_announced(first) or may_be_cpu):
        return None
    if (count := _announcement(first).tensor_ranks) != ranks:
        cause = f"it has {count} ranks, and the ticket says {ranks}"
        raise Refusal("parallelism", cause, "have the router pass tp_size on")
    by_rank = [_joined([_announcement(ask(at, rank)) for at in range(stages)]) for rank in range(ranks)]
    fields = vars(by_rank[0])
    return Peer(**fields, address=address, engine_id=first["engine_id"], in_gpu_memory=in_gpu, ranks=by_rank)


def _announcement(fields: dict[str, Any]) -> Announcement:
    if not is_announced(fields):
        remedy = f"install kvpack {kvpack.__version__} on it, and see that its log says that kvpack is loaded"
        raise Refusal("compatibility", "it does not run this release of kvpack", remedy)
    announcement: Announcement = msgspec.convert(fields["kvpack"], Announcement)
    return announcement


def _joined(stages: list[Announcement]) -> Announcement:
    """Each pipeline stage has some of the layers, and a buffer of its own."""
    joined: dict[str, Any] = {"shared_buffer": None} if len(stages) > 1 else {}
    for name in ("layers", "states", "group_of", "rotary_tables"):
        joined[name] = {key: value for stage in stages for key, value in getattr(stage, name).items()}
    return dataclasses.replace(stages[0], **joined)
