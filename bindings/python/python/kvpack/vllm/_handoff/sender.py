"""The copy from an accelerator to the host buffer that NIXL reads, which may pack on the way."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import kvpack
from kvpack import _device
from kvpack._device.registration import register

from . import host_buffer
from .report import logger
from .settings import BadSetting
from .sides import Form, Server, element_type

# For the staged way. A GPU worker is forked, so it has no OpenMP team.
_THREADS = 16


def make_sender(own: Server, caches: dict[str, Any], buffers: dict[str, Any], order: str) -> "Sender | None":
    """None leaves the copy to vLLM."""
    layout = own.settings.send_layout
    try:
        if buffers and own.settings.mode != "hook":
            return Sender(own, caches, buffers, _packed(own, order) if layout != "plain" else {})
    except Exception as error:
        if layout != "plain":
            raise BadSetting(f"kvpack_send_layout is {layout!r}, but {error}") from error
        logger.warning("kvpack leaves the copy to the host buffer to vLLM: %s", error)
    if layout != "plain":
        why = "KVPACK_VLLM is hook" if buffers else "this server has no host buffer"
        logger.warning("kvpack_send_layout has no effect, since %s", why)
    return None


def _packed(own: Server, order: str) -> dict[str, Form]:
    if own.settings.pushes:
        raise ValueError("the connector pushes")
    if order != "LBHNC":
        raise ValueError(f"the host buffer is {order}, and packed blocks need LBHNC")
    backends = {name: backend for name, backend in own.backends.items() if name not in own.states}
    for name, backend in backends.items():
        if backend not in (*own.settings.plain_backends, *own.settings.trusted_backends):
            raise ValueError(f"the {backend} backend is not known to hold plain rows of keys and values")
        if own.is_latent or name not in own.even_layers:
            raise ValueError(f"the rows of {name} are not a key and a value of one size")
    return dict.fromkeys(backends, Form(element_type(*own.dtypes), own.settings.send_layout))


class Sender:
    def __init__(self, own: Server, caches: Any, buffers: Any, packed: dict[str, Form]) -> None:
        self.packed = packed
        failure = register(self, list(buffers.values()), next(iter(caches.values())).device)
        staged_before = _device.taken["staged"]
        # No request has block 0 yet. This checks the caches, and compiles the kernel.
        for group in own.groups:
            self._save({name: caches[name] for name in group.layers if name in caches}, buffers, [0], [0])
        why = failure or "the direct kernel does not cover these caches"
        way = f"staged, since {why}" if _device.taken["staged"] > staged_before else "direct"
        size = f"{host_buffer.describe(buffers)}, {'not pinned' if failure else 'pinned'}"
        line = "kvpack %s fills the host buffer: layout %s, %s. It takes %s."
        logger.info(line, kvpack.__version__, own.settings.send_layout, way, size)

    def in_place_of(self, stock: Callable[..., None]) -> Callable[..., None]:
        """The last argument of vLLM's copy is its direction."""
        return lambda *args: self._save(*args[:-1]) if args[-1] == "d2h" else stock(*args)

    def _save(self, caches: Any, buffers: Any, blocks: list[int], places: list[int]) -> None:
        alike = defaultdict(list)
        for name, cache in caches.items():
            layout = self.packed[name].layout if name in self.packed else "plain"
            alike[layout, cache.dim(), cache.shape[-1]].append(name)
        # Peers may be reading blocks that are saved again, and only ever see their final bytes.
        for (layout, *_), names in alike.items():
            source = _described([caches[name] for name in names], "plain")
            destination = _described([buffers[name] for name in names], layout)
            kvpack.convert(source, destination, blocks, places, threads=_THREADS)


def _described(caches: list[Any], layout: str) -> kvpack.Cache:
    if caches[0].dim() == 3:
        return kvpack.Cache.latent(caches)
    return kvpack.Cache.fused(caches, order="head-major", layout=layout, key_dim=caches[0].shape[-1] // 2)
