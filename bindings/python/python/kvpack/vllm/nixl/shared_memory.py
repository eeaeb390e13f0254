"""A host buffer in System V shared memory: how its server describes it, and how a decoder checks and maps it.

Unlike a file in /dev/shm, a segment can be opened after it has been marked for removal, and never shrinks
under a reader. Beside the buffer the server keeps a seal, a small segment with a digest of the description.
It proves to a decoder that the two share memory, and it vanishes when the server ends.
"""

import ctypes
import hashlib
import json
import mmap
import os
import weakref
from collections.abc import Iterator
from typing import Any

import torch

from ..formats import LocalCache, Peer

_IPC_PRIVATE, _IPC_RMID, _IPC_STAT, _SHM_RDONLY = 0, 0, 2, 0o10000
_OWNER_ONLY, _TO_BE_REMOVED, _MADV_POPULATE_READ = 0o600, 0o1000, 22
_SEAL_BYTES, _PIECE_BYTES = 32, 16 << 20
_libc = ctypes.CDLL(None, use_errno=True)
_libc.shmat.restype = ctypes.c_ssize_t


class OwnBuffer:
    def __init__(self, size: int) -> None:
        (self._id, self.memory), (self._seal_id, self._seal) = _create(size), _create(_SEAL_BYTES)

    def describe(self, own: LocalCache, engine_id: str) -> tuple[int, str]:
        """For the handshake: the seal's id, and each layer's shape, strides and offset in elements."""
        start, nonce = ctypes.addressof(self.memory), os.urandom(16).hex()  # another host may have these ids
        layers = {
            name: (each.shape, each.stride(), (each.data_ptr() - start) // each.element_size())
            for name, each in own.host_buffers.items()
        }
        description = json.dumps([self._id, len(self.memory), nonce, layers])
        self._seal[:] = _digest(engine_id, own.rank, description)
        return self._seal_id, description


class PeerBuffer:
    """One rank's. Making one raises unless the peer's description is sealed in this host's memory."""

    def __init__(self, peer: Peer, rank: int) -> None:
        if not (offer := peer.ranks[rank].shared_buffer):
            raise LookupError("it shares no host buffer")
        self._seal_id, description = offer
        if bytes(_read_only(self._seal_id, _SEAL_BYTES)) != _digest(peer.engine_id, rank, description):
            raise LookupError("the shared memory that it names is not its own")
        segment, size, _, self._layers = json.loads(description)
        self._memory = _read_only(segment, size)

    def view(self, name: str, dtype: Any) -> Any:
        """torch refuses a view that reaches outside the buffer."""
        return torch.frombuffer(self._memory, dtype=torch.uint8).view(dtype).as_strided(*self._layers[name])

    def map_pages(self) -> Iterator[bool]:
        """A piece at each step. Else each page's first read is a fault, which takes five times as long."""
        for start in range(0, len(self._memory), _PIECE_BYTES):
            size = ctypes.c_size_t(min(_PIECE_BYTES, len(self._memory) - start))
            _libc.madvise(ctypes.byref(self._memory, start), size, _MADV_POPULATE_READ)  # from Linux 5.14
            yield True

    def is_standing(self) -> bool:
        return _exists(self._seal_id, _SEAL_BYTES)


def _digest(engine_id: str, rank: int, description: str) -> bytes:
    return hashlib.sha256(json.dumps([engine_id, rank, description]).encode()).digest()


class _Status(ctypes.Structure):
    """`struct shmid_ds` of 64-bit Linux."""

    _fields_ = (
        *((name, ctypes.c_uint32) for name in ("key", "uid", "gid", "cuid", "cgid")),
        ("mode", ctypes.c_uint16),
        ("_before_size", ctypes.c_byte * 26),
        ("size", ctypes.c_uint64),
        ("_after_size", ctypes.c_byte * 56),
    )


def _create(size: int) -> tuple[int, Any]:
    """A new segment's id and its zeroed bytes."""
    segment = _checked(_libc.shmget(_IPC_PRIVATE, ctypes.c_size_t(size), _OWNER_ONLY))
    try:
        memory = _attach(segment, size, 0)
    finally:
        _libc.shmctl(segment, _IPC_RMID, None)  # so Linux frees it when its last process has ended
    _libc.madvise(memory, ctypes.c_size_t(size), mmap.MADV_HUGEPAGE)  # where the host allows it
    return segment, memory


def _exists(segment: int, size: int) -> bool:
    """Whether this user has a segment of that id and size, of the kind that `_create` makes."""
    status, expected = _Status(), (os.geteuid(), _OWNER_ONLY | _TO_BE_REMOVED, size)
    is_there = 0 <= segment < 2**31 and _libc.shmctl(segment, _IPC_STAT, ctypes.byref(status)) == 0
    return is_there and (status.cuid, status.mode, status.size) == expected


def _read_only(segment: int, size: int) -> Any:
    if not _exists(segment, size):
        raise LookupError("it is on another host, in another IPC namespace, or another user's")
    return _attach(segment, size, _SHM_RDONLY)


def _attach(segment: int, size: int, flags: int) -> Any:
    """It stays attached for as long as anything refers to the result."""
    address = _checked(_libc.shmat(segment, None, flags))
    memory = (ctypes.c_ubyte * size).from_address(address)
    weakref.finalize(memory, _libc.shmdt, ctypes.c_void_p(address)).atexit = False
    _libc.madvise(memory, ctypes.c_size_t(size), mmap.MADV_DONTFORK)  # or a child would keep it alive
    _libc.madvise(memory, ctypes.c_size_t(size), mmap.MADV_DONTDUMP)  # it holds users' prompts
    return memory


def _checked(result: int) -> int:
    if result == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result
