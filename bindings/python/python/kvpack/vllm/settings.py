"""kvpack's environment variables, and its keys in `kv_connector_extra_config`."""

import os
from collections.abc import Mapping
from typing import Any

# The layouts that CPU attention reads.
PACKED = ("vec", "amx", "amx-fp8", "bfmmla")
_MODES = ("on", "strict", "untested", "off")


class BadSetting(ValueError):
    """The operator's to mend, so it stops the server."""


def read_mode() -> str:
    return _read("KVPACK_VLLM", _MODES)


def wants_attention() -> bool:
    return _read("KVPACK_VLLM_ATTENTION", ("on", "off")) == "on"


def _read(name: str, choices: tuple[str, ...]) -> str:
    setting = os.environ.get(name, "")
    choice = {"": "on", "1": "on", "0": "off"}.get(setting, setting.lower())
    if choice not in choices:
        raise BadSetting(f"{name} is {setting!r}, and must be in {choices}")
    return choice


class Settings:
    def __init__(self, keys: Mapping[str, Any]) -> None:
        self._unread = {key: value for key, value in keys.items() if key.lower().startswith("kvpack")}
        self.send_layout: str = self._take("kvpack_send_layout", "plain", *PACKED)
        self.store_layout: str = self._take("kvpack_store_layout", "", "plain", "native")
        self.convert_dtype: bool = self._take("kvpack_convert_dtype", False, True)
        self.same_host: bool = self._take("kvpack_same_host", True, False)
        self.plain_backends: list[str] = self._take("kvpack_plain_backends", [])
        self.checkpoint: str = self._take("kvpack_checkpoint", "")
        if self._unread:
            raise BadSetting(f"kvpack has no setting {min(self._unread)!r}. Mend its name, or remove it.")

    def _take(self, key: str, default: object, *others: object) -> Any:
        """Without `others`, any value of the default's type will do."""
        if (value := self._unread.pop(key, None)) is None:
            return default
        if others and value not in (default, *others):
            raise BadSetting(f"{key} is {value!r}, and must be in {(default, *others)}")
        if type(value) is not type(default):
            raise BadSetting(f"{key} is {value!r}, and must be a {type(default).__name__}")
        return value
