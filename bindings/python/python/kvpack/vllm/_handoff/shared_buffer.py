"""A host buffer in shared memory: how its server describes it, and how a decoder checks that and maps it.

Beside the buffer the server keeps a seal, a small segment with a digest of the description. A decoder that
finds the seal has proof that it shares that server's memory, and that the description is the server's own.
Only the server stays attached to the seal, so it vanishes when the server ends.
"""

import hashlib
import json
import os
from collections.abc import Iterator
from typing import Any

import torch

from . import segment
from .sides import Server, Side

_SEAL_BYTES, _PIECE_BYTES = 32, 16 << 20


class NotShared(Exception):
    """Says why a peer's memory is out of reach, as it ordinarily is for some peers."""


def _digest(engine_id: str, rank: int, description: str) -> bytes:
    return hashlib.sha256(json.dumps([engine_id, rank, description]).encode()).digest()


class OwnBuffer:
    def __init__(self, size: int) -> None:
        self._id, self.memory = segment.create(size)
        self._seal_id, self._seal = segment.create(_SEAL_BYTES)
        self._nonce = os.urandom(16).hex()  # since another host's server may have the same ids

    def describe(self, own: Server, buffers: dict[str, Any], engine_id: str) -> tuple[int, str]:
        """For the handshake: the seal's id, and where each layer lies, in elements."""
        start = torch.frombuffer(self.memory, dtype=torch.uint8).data_ptr()
        layers = {
            name: {
                "group": index,
                "offset": (buffer.data_ptr() - start) // buffer.element_size(),
                "shape": buffer.shape,
                "strides": buffer.stride(),
                "parts": own.state_parts.get(name),
            }
            for index, group in enumerate(own.groups)
            for name in group.layers
            if (buffer := buffers.get(name)) is not None
        }
        fields = {"segment": self._id, "bytes": len(self.memory), "nonce": self._nonce, "layers": layers}
        description = json.dumps(fields)
        self._seal[:] = _digest(engine_id, own.rank, description)
        return self._seal_id, description


class PeerBuffer:
    """One rank's. Making one raises unless the peer's description is sealed in this host's memory."""

    def __init__(self, peer: Side, rank: int) -> None:
        if len(peer.shared_buffers) != peer.tensor_ranks:
            raise NotShared("it has several pipeline stages")
        if not peer.shared_buffers[rank]:
            raise NotShared("it shares no memory, which takes kvpack_same_host and a host buffer there")
        self.seal, description = peer.shared_buffers[rank]
        if not is_standing(self.seal):
            raise NotShared("it is on another host, in another IPC namespace, or another user's")
        if bytes(segment.read_only(self.seal, _SEAL_BYTES)) != _digest(peer.engine_id, rank, description):
            raise NotShared("the shared memory that it names is not its own")
        fields = json.loads(description)
        self._memory = segment.read_only(fields["segment"], fields["bytes"])
        self.layers: dict[str, Any] = fields["layers"]

    def view(self, name: str, dtype: Any) -> Any:
        """torch refuses a view that reaches outside the buffer."""
        layer = self.layers[name]
        elements = torch.frombuffer(self._memory, dtype=torch.uint8).view(dtype)
        return elements.as_strided(layer["shape"], layer["strides"], layer["offset"])

    def map_pages(self) -> Iterator[bool]:
        """A piece at each step. Else each page's first read is a fault, which takes five times as long."""
        for start in range(0, len(self._memory), _PIECE_BYTES):
            segment.populate(self._memory, start, min(_PIECE_BYTES, len(self._memory) - start))
            yield True


def is_standing(seal: int) -> bool:
    return segment.exists(seal, _SEAL_BYTES)
