"""Makes vLLM's NIXL connector on a CPU behave as on an accelerator with `"kv_buffer_device": "cpu"`."""

import contextlib
import os
from unittest import mock

import stand_in_device
from vllm.distributed.kv_transfer.kv_connector.v1.nixl.base_scheduler import NixlBaseConnectorScheduler
from vllm.distributed.kv_transfer.kv_connector.v1.nixl.base_worker import NixlBaseConnectorWorker
from vllm.platforms.cpu import CpuPlatform


def _followed_by(owner, method, action):
    stock = getattr(owner, method)

    def replacement(self, *args, **kwargs):
        stock(self, *args, **kwargs)
        action(self)

    return mock.patch.object(owner, method, replacement)


def _use_host_buffer(connector):
    connector.use_host_buffer, connector.device_type = True, "stand-in"


def _move_to_the_device(worker):
    """Only for kvpack: vLLM's own copy would put its indices on a real device."""
    if os.environ.get("KVPACK_VLLM") != "off":
        caches = worker.device_kv_caches.items()
        worker.device_kv_caches = {name: stand_in_device.to_device(cache) for name, cache in caches}
    # What an unsaved slot holds is then the same in every run.
    for buffer in worker.host_xfer_buffers.values():
        buffer.zero_()


def _copy_blocks(source, destination, blocks, places):
    destination[places] = source[blocks]


@contextlib.contextmanager
def installed():
    """For the time in which connectors are made. Their copies need `stand_in_device.installed`."""
    CpuPlatform.swap_out_blocks_to_host = staticmethod(_copy_blocks)
    with (
        _followed_by(NixlBaseConnectorScheduler, "__init__", _use_host_buffer),
        _followed_by(NixlBaseConnectorWorker, "__init__", _use_host_buffer),
        _followed_by(NixlBaseConnectorWorker, "register_kv_caches", _move_to_the_device),
        mock.patch("kvpack._device.direct.can_run", return_value=False),
    ):
        yield
