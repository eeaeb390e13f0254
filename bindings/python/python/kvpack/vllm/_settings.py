"""kvpack's keys in `kv_connector_extra_config`."""

from collections.abc import Sequence
from typing import Any

from ._layers import LAYOUTS

# Those whose rows are a token's key and then its value. vLLM assumes that of all, but ROCM_ATTN and B12X
# have pages of the same size in other orders.
_PLAIN_BACKENDS = (
    *("FLASH_ATTN", "FLASHINFER", "FLASHINFER_TS", "TRITON_ATTN", "TRITON_FLASH_ATTN", "TRITON_FLASHINFER"),
    *("FLEX_ATTENTION", "HPC_ATTN", "ROCM_AITER_UNIFIED_ATTN", "ROCM_RDNA_ATTN"),
)


class BadSetting(ValueError):
    pass


class Settings:
    def __init__(self, worker: Any) -> None:
        self._get = worker.kv_transfer_config.get_from_extra_config
        self.send_layout: str = self._one_of("kvpack_send_layout", "plain", *LAYOUTS)
        self.peer_layout: str | None = self._one_of("kvpack_peer_layout", None, "refuse", *LAYOUTS)
        self.require_known_dtype = self._flag("kvpack_require_known_dtype")
        self.convert_dtype = self._flag("kvpack_convert_dtype")

        stated = self._get("kvpack_plain_backends", None)
        if not isinstance(stated, list | tuple | None):
            raise BadSetting(f"kvpack_plain_backends is {stated!r}, and must be a list of names")
        self.plain_backends: Sequence[str] = _PLAIN_BACKENDS if stated is None else stated
        # Any plugin's backend has this name.
        self.trusted_backends: Sequence[str] = ["CUSTOM"] if stated is None else []

    def _one_of(self, key: str, default: str | None, *others: str) -> Any:
        value = self._get(key, default)
        if value not in (default, *others):
            raise BadSetting(f"{key} is {value!r}, and must be in {tuple(filter(None, (default, *others)))}")
        return value

    def _flag(self, key: str) -> bool:
        value = self._get(key, False)
        if not isinstance(value, bool):
            raise BadSetting(f"{key} is {value!r}, and must be true or false")
        return value
