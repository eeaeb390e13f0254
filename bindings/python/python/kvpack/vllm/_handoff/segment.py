"""System V shared memory that only one user can open, and that Linux frees when its last process has ended.

Unlike a file in /dev/shm, a segment can still be opened after it has been marked for removal, and can never
shrink under a reader. Containers share it if they share their IPC namespace.
"""

import ctypes
import mmap
import os
import weakref
from pathlib import Path
from typing import Any

import psutil

_IPC_PRIVATE, _IPC_RMID, _IPC_STAT, _SHM_RDONLY = 0, 0, 2, 0o10000
_OWNER_ONLY, _TO_BE_REMOVED, _MADV_POPULATE_READ = 0o600, 0o1000, 22
_MEMORY_LIMIT = Path("/sys/fs/cgroup/memory.max")  # of a container

_libc = ctypes.CDLL(None, use_errno=True)
_libc.shmat.restype = ctypes.c_ssize_t


class _Status(ctypes.Structure):
    """`struct shmid_ds` of 64-bit Linux."""

    _fields_ = (
        *((name, ctypes.c_uint32) for name in ("key", "uid", "gid", "cuid", "cgid")),
        ("mode", ctypes.c_uint16),
        ("_before_size", ctypes.c_byte * 26),
        ("size", ctypes.c_uint64),
        ("_after_size", ctypes.c_byte * 56),
    )


def create(size: int) -> tuple[int, Any]:
    """A new segment's id and its zeroed bytes. All its pages are taken now, so none can be lacking later."""
    if size > (room := _room()):  # Linux would grant it, and then kill a process
        raise OSError(f"only {max(0, room) / 2**30:.2f} GiB are available")
    segment = _checked(_libc.shmget(_IPC_PRIVATE, ctypes.c_size_t(size), _OWNER_ONLY))
    try:
        memory = _attach(segment, size, 0)
    finally:
        _libc.shmctl(segment, _IPC_RMID, None)
    _libc.madvise(memory, ctypes.c_size_t(size), mmap.MADV_HUGEPAGE)  # where the host allows it
    memoryview(memory).cast("B")[:: mmap.PAGESIZE] = bytes(-(-size // mmap.PAGESIZE))
    return segment, memory


def exists(segment: int, size: int) -> bool:
    """Whether this user has a segment of that id and size, of the kind that `create` makes."""
    status, expected = _Status(), (os.geteuid(), _OWNER_ONLY | _TO_BE_REMOVED, size)
    is_there = 0 <= segment < 2**31 and _libc.shmctl(segment, _IPC_STAT, ctypes.byref(status)) == 0
    return is_there and (status.cuid, status.mode, status.size) == expected


def read_only(segment: int, size: int) -> Any:
    """The bytes of another process's segment. Writing them is a segmentation fault."""
    if not exists(segment, size):
        raise FileNotFoundError("this user has no such shared memory here")
    return _attach(segment, size, _SHM_RDONLY)


def populate(memory: Any, start: int, size: int) -> None:
    """Only a hint, which Linux takes from 5.14 on."""
    _libc.madvise(ctypes.byref(memory, start), ctypes.c_size_t(size), _MADV_POPULATE_READ)


def _room() -> int:
    limit = _MEMORY_LIMIT.read_text().strip() if _MEMORY_LIMIT.exists() else "max"
    available: int = psutil.virtual_memory().available
    return available if limit == "max" else min(available, int(limit) - psutil.Process().memory_info().rss)


def _attach(segment: int, size: int, flags: int) -> Any:
    """It stays attached for as long as anything refers to the result."""
    address = _checked(_libc.shmat(segment, None, flags))
    memory = (ctypes.c_ubyte * size).from_address(address)
    weakref.finalize(memory, _libc.shmdt, ctypes.c_void_p(address)).atexit = False
    _libc.madvise(memory, ctypes.c_size_t(size), mmap.MADV_DONTFORK)  # or a child would keep it alive
    return memory


def _checked(result: int) -> int:
    if result == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result
