"""An accelerator for machines that have none: CPU memory that kvpack may reach only through torch's calls.

As on a real one, a non-blocking copy to the host lands only once it is waited for, and what such a copy to
the device reads must stay as it is until then.
"""

import contextlib
import functools
import weakref
from types import SimpleNamespace
from unittest import mock

import torch
from torch.utils import _pytree

DEVICE = torch.device("cuda:0")
_queued = []
_pinned = weakref.WeakSet()


class OnDevice(torch.Tensor):
    device, is_cpu = DEVICE, False

    def cpu(self):
        return _plain(self).clone()

    def __dlpack__(self, **_):
        raise BufferError("the CPU cannot read a device's memory")

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if function is torch.Tensor.copy_:
            return _copy(*args, **kwargs)
        tensors = [leaf for leaf in _pytree.tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        assert all(isinstance(tensor, cls) for tensor in tensors), f"{function} mixes devices"
        return super().__torch_function__(function, types, args, kwargs)


def _plain(tensor):
    with torch._C.DisableTorchFunctionSubclass():
        return tensor.as_subclass(torch.Tensor)


def _copy(to, source, non_blocking=False):
    contents = _plain(source).clone()
    if non_blocking and not isinstance(to, OnDevice):
        to.fill_(-1)
        _queued.append(lambda: to.copy_(contents))
        return to
    _plain(to).copy_(contents)
    if non_blocking:

        def check():
            assert torch.equal(_plain(source), contents), "a copy's source changed while it was in flight"

        _queued.append(check)
    return to


class _Event:
    def __init__(self, blocking=False):
        self._after = []

    def record(self, stream=None):
        self._after = list(_queued)

    def synchronize(self):
        while _queued and _queued[0] in self._after:
            _queued.pop(0)()


def _stream(device=None, priority=0):
    return SimpleNamespace(priority=priority, wait_event=_Event.synchronize)


def to_device(tensor):
    """The same memory, on the stand-in."""
    return tensor.as_subclass(OnDevice)


def pin(tensor):
    _pinned.add(tensor.untyped_storage())
    return tensor


def queue(work):
    """Runs `work` once the stream is waited for."""
    _queued.append(work)


def is_idle():
    return not _queued


@contextlib.contextmanager
def installed():
    module = SimpleNamespace(
        Event=_Event, Stream=_stream, current_stream=_stream, set_device=lambda device: None
    )
    module.device = module.stream = contextlib.nullcontext
    empty, module_of = torch.empty, torch.get_device_module

    def pinnable(*args, pin_memory=False, **kwargs):
        return pin(empty(*args, **kwargs)) if pin_memory else empty(*args, **kwargs)

    def covers(spans):
        ranges = [(storage.data_ptr(), storage.data_ptr() + storage.nbytes()) for storage in _pinned]
        return all(any(start <= first and last <= end for start, end in ranges) for first, last in spans)

    @functools.wraps(module_of)  # torch.compile looks for the function that it wraps
    def device_module(at=None):
        return module if str(at) == str(DEVICE) else module_of(at)

    with (
        mock.patch("torch.empty", pinnable),
        mock.patch("kvpack._device.mapping.covers", covers),
        mock.patch("torch.get_device_module", device_module),
    ):
        yield
