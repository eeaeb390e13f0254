"""`KVPACK_VLLM`, and kvpack's keys in `kv_connector_extra_config`."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

# The layouts that CPU attention reads.
PACKED = ("vec", "amx", "amx-fp8", "bfmmla")
STORE_LAYOUT = "kvpack_store_layout"
_MODES = {"on": "on", "1": "on", "": "on", "strict": "strict", "hook": "hook", "off": "off", "0": "off"}
# Those whose rows are a token's key and then its value. vLLM assumes that of all, but ROCM_ATTN and B12X
# have pages of the same size in other orders.
_PLAIN_BACKENDS = (
    *("FLASH_ATTN", "FLASHINFER", "FLASHINFER_TS", "TRITON_ATTN", "TRITON_FLASH_ATTN", "TRITON_FLASHINFER"),
    *("FLEX_ATTENTION", "HPC_ATTN", "ROCM_AITER_UNIFIED_ATTN", "ROCM_RDNA_ATTN", "XPU_ATTN"),
)


class BadSetting(ValueError):
    """The operator's to mend, so it stops the server on any release of vLLM."""


def read_mode() -> str:
    setting = os.environ.get("KVPACK_VLLM", "")
    if setting.lower() not in _MODES:
        raise BadSetting(f"KVPACK_VLLM is {setting!r}, and must be on, strict, hook or off")
    return _MODES[setting.lower()]


def read_store_layout(keys: Mapping[str, Any]) -> str | None:
    if (layout := keys.get(STORE_LAYOUT)) not in (None, "plain", "native"):
        raise BadSetting(f"{STORE_LAYOUT} is {layout!r}, and must be 'plain' or 'native'")
    return layout


class Settings:
    def __init__(self, mode: str, keys: Mapping[str, Any], pushes: bool = False) -> None:
        self.mode, self._keys, self.pushes = mode, keys, pushes
        self.checks_hash = bool(keys.get("enforce_handshake_compat", True))  # these two are vLLM's
        self.lease_seconds: float = keys.get("kv_lease_duration", 30)
        self.send_layout: str = self._one_of("kvpack_send_layout", "plain", *PACKED)
        self.peer_layout: str | None = self._one_of("kvpack_peer_layout", None, "refuse", *PACKED)
        self.require_known_dtype: bool = self._one_of("kvpack_require_known_dtype", False, True)
        self.convert_dtype: bool = self._one_of("kvpack_convert_dtype", False, True)
        self.same_host: bool = self._one_of("kvpack_same_host", False, True)

        stated = keys.get("kvpack_plain_backends")
        if not isinstance(stated, list | tuple | None):
            raise BadSetting(f"kvpack_plain_backends is {stated!r}, and must be a list of names")
        self.plain_backends: Sequence[str] = _PLAIN_BACKENDS if stated is None else stated
        # Any plugin's backend has this name.
        self.trusted_backends: Sequence[str] = ["CUSTOM"] if stated is None else []

    def _one_of(self, key: str, default: object, *others: object) -> Any:
        value, allowed = self._keys.get(key, default), others if default is None else (default, *others)
        if value is not default and (value not in allowed or type(value) is not type(others[0])):
            raise BadSetting(f"{key} is {value!r}, and must be in {allowed}")
        return value
