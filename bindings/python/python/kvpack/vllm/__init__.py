"""kvpack inside vLLM. Importing this needs neither vLLM nor torch."""

import os

from ._cache_op import reshape_and_cache

__all__ = ["register", "reshape_and_cache"]

_MODES = {"on": "on", "1": "on", "": "on", "hook": "hook", "off": "off", "0": "off"}

# The connector relies on the meaning of private methods, which no check of their names can confirm.
_OLDEST, _NEWEST = (0, 32), (0, 35)


def register() -> None:
    """Replaces vLLM's CPU packer and extends its NIXL connectors, as far as `KVPACK_VLLM` allows."""
    setting = os.environ.get("KVPACK_VLLM", "")
    mode = _MODES.get(setting.lower())
    if mode is None:
        raise ValueError(f"KVPACK_VLLM is {setting!r}, and must be on, hook or off")
    if mode == "off":
        return

    from . import _connector, _hook, _internals
    from ._internals import current_platform, logger, vllm

    if current_platform.is_cpu():
        _hook.install(_internals.platform)
    if _OLDEST <= vllm.__version_tuple__[:2] <= _NEWEST:
        _connector.install(convert=mode == "on")
    elif current_platform.is_cpu():
        logger.warning(
            "kvpack knows the NIXL connector of vLLM %d.%d to %d.%d, so that of %s stays as it is. Feed this "
            "server from one kind of prefill server only, with the same dtype and block size.",
            *_OLDEST,
            *_NEWEST,
            vllm.__version__,
        )
