"""kvpack inside vLLM. Importing this needs neither vLLM nor torch."""

import os

from ._cache_op import reshape_and_cache
from ._releases import SUPPORTED, is_supported

__all__ = ["register", "reshape_and_cache"]

_MODES = {"on": "on", "1": "on", "": "on", "strict": "strict", "hook": "hook", "off": "off", "0": "off"}


def register() -> None:
    """Replaces vLLM's CPU packer and extends its NIXL connectors, as far as `KVPACK_VLLM` allows."""
    setting = os.environ.get("KVPACK_VLLM", "")
    mode = _MODES.get(setting.lower())
    if mode is None:
        raise ValueError(f"KVPACK_VLLM is {setting!r}, and must be on, strict, hook or off")
    if mode == "off":
        return

    from . import _connector, _hook, _internals, _startup
    from ._internals import current_platform, vllm

    if not is_supported(version := vllm.__version__):
        if mode == "strict":
            raise RuntimeError(f"KVPACK_VLLM is strict, but kvpack supports vLLM {SUPPORTED}, not {version}")
        mode = "untested"
    if current_platform.is_cpu():
        _hook.install(_internals.platform)
    _connector.install(mode)
    _startup.install(mode)
