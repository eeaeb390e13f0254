"""Replaces vLLM's copy from an accelerator to the host buffer that NIXL reads, and may pack on the way."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import kvpack
from kvpack import _device
from kvpack._device.registration import register

from ._internals import logger
from ._layers import Layer, element_type, own_dtypes
from ._settings import Settings

_SETTING = "kvpack_send_layout"
# For the staged way. A GPU worker is forked, so it has no OpenMP team.
_THREADS = 16


def install(worker: Any, reason_not_to: str | None) -> list[Layer]:
    """Gives the layers that this server sends packed."""
    settings = Settings(worker)
    layout = settings.send_layout
    if reason_not_to or not worker.use_host_buffer:
        if layout != "plain":
            reason = reason_not_to or "this server has no host buffer"
            logger.warning("%s has no effect, since %s", _SETTING, reason)
        return []
    if layout != "plain" and (obstacle := _obstacle(worker, settings)):
        raise ValueError(f"{_SETTING} is {layout!r}, but {obstacle}")
    try:
        saver = _Saver(worker, layout)
    except Exception as error:
        if layout != "plain":
            raise ValueError(f"{_SETTING} is {layout!r}, but kvpack cannot write that: {error}") from error
        logger.warning("kvpack leaves the copy to the host buffer to vLLM: %s", error)
        return []

    set_copy = worker.set_host_xfer_buffer_ops
    worker.set_host_xfer_buffer_ops = lambda stock: set_copy(saver.in_place_of(stock))
    dtype = element_type(*own_dtypes(worker))
    names = worker._layer_specs if layout != "plain" else []
    return [Layer(name, worker.host_xfer_buffers[name], dtype, layout) for name in names]


def _obstacle(worker: Any, settings: Settings) -> str | None:
    """Why this server cannot send packed blocks, if it cannot."""
    if worker._TRANSFER_MODE != "pull":
        return "the connector pushes"
    if worker.host_buffer_kv_cache_layout != "LBHNC":
        return f"the host buffer is {worker.host_buffer_kv_cache_layout}, and packed blocks need LBHNC"
    for backend in worker.attn_backends:
        if backend.get_name() not in (*settings.plain_backends, *settings.trusted_backends):
            return f"the {backend.get_name()} backend is not known to hold plain rows of keys and values"
    for name, spec in worker._layer_specs.items():
        if worker.use_mla or worker.device_kv_caches[name].shape[-1] != 2 * spec.head_size:
            return f"the rows of {name} are not a key and a value of one size"
    return None


class _Saver:
    def __init__(self, worker: Any, layout: str) -> None:
        caches, buffers = worker.device_kv_caches, worker.host_xfer_buffers
        self._layout, self._alike = layout, defaultdict(list)
        for name, cache in caches.items():
            self._alike[cache.dim(), cache.shape[-1]].append(name)
        failure = register(self, list(buffers.values()), next(iter(caches.values())).device)
        staged_before = _device.taken["staged"]
        # No request has block 0 yet. This checks the caches, and compiles the kernel.
        self._save(caches, buffers, [0], [0])
        way = "direct"
        if _device.taken["staged"] > staged_before:
            way = f"staged, since {failure or 'the direct kernel does not cover these caches'}"
        logger.info("kvpack %s fills the host buffer: layout %s, %s", kvpack.__version__, layout, way)

    def in_place_of(self, stock: Callable[..., None]) -> Callable[..., None]:
        def copy(source: Any, destination: Any, blocks: list[int], places: list[int], direction: str) -> None:
            if direction == "d2h":
                self._save(source, destination, blocks, places)
            else:
                stock(source, destination, blocks, places, direction)

        return copy

    def _save(self, caches: Any, buffers: Any, blocks: list[int], places: list[int]) -> None:
        # Peers may be reading blocks that are saved again, and only ever see their final bytes.
        for names in self._alike.values():
            source = _described([caches[name] for name in names], "plain")
            destination = _described([buffers[name] for name in names], self._layout)
            kvpack.convert(source, destination, blocks, places, threads=_THREADS)


def _described(caches: list[Any], layout: str) -> kvpack.Cache:
    if caches[0].dim() == 3:
        return kvpack.Cache.latent(caches)
    return kvpack.Cache.fused(caches, order="head-major", layout=layout, key_dim=caches[0].shape[-1] // 2)
