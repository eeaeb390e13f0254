"""Installs the plugin in a process, and says once for each server that it is there."""

import functools
import pkgutil
from collections.abc import Iterator, Mapping
from typing import Any

import vllm
from vllm.platforms import current_platform

import kvpack

from .._adapter import names
from .._adapter.releases import SUPPORTED, label
from .._fixes import slow_packer
from .._handoff.report import logger
from .protections import OTHER_CONNECTORS, PEERS, Protections

_CONNECTORS = ("NixlConnector", "NixlPullConnector", "NixlPushConnector")
_STRICT = "KVPACK_VLLM is strict, but kvpack"


def install(mode: str) -> None:
    if label(mode, vllm.__version__) != mode == "strict":
        raise RuntimeError(f"{_STRICT} supports vLLM {SUPPORTED}, not {vllm.__version__}")
    if current_platform.is_cpu():
        slow_packer.install(pkgutil.resolve_name("vllm.platforms.cpu:CpuPlatform"))
    off = Protections()
    with off.setting_up(PEERS):
        # vLLM also goes by a connector's name for its own checks and defaults, so the names stay.
        loaders = names.Factory.of()._registry
        for name in loaders.keys() & _CONNECTORS:
            if getattr(loaders[name], "func", None) is not _load:
                loaders[name] = functools.partial(_load, loaders[name], mode)
    with off.setting_up(OTHER_CONNECTORS):
        _watch(pkgutil.resolve_name("vllm.engine.arg_utils:EngineArgs"), label(mode, vllm.__version__))
    off.announce(mode)


def _load(load_stock: Any, mode: str) -> type:
    from .wrapper import wrap  # only now, so that a server without NIXL never imports that

    return wrap(load_stock(), mode)


def _watch(engine_args: Any, mode: str) -> None:
    """Plugins load in each of a server's processes, but only the first makes the configuration."""
    stock = getattr(engine_args.create_engine_config, "without_kvpack", engine_args.create_engine_config)

    @functools.wraps(stock)
    def create_engine_config(*args: Any, **kwargs: Any) -> Any:
        config = stock(*args, **kwargs)
        _greet(mode, tuple(_connectors(vars(config.kv_transfer_config))) if config.kv_transfer_config else ())
        return config

    vars(create_engine_config)["without_kvpack"] = stock
    engine_args.create_engine_config = create_engine_config


def _connectors(config: Mapping[str, Any]) -> Iterator[str]:
    """Each connector's name, after its module if that is given, since it then bypasses kvpack's."""
    name, module = config.get("kv_connector"), config.get("kv_connector_module_path")
    if name and (module or name != "MultiConnector"):
        yield f"{module}.{name}" if module else name
    for child in config.get("kv_connector_extra_config", {}).get("connectors", ()):
        yield from _connectors(child)


@functools.cache
def _greet(mode: str, connectors: tuple[str, ...]) -> None:
    others = [name for name in connectors if name not in _CONNECTORS]
    if mode == "strict" and len(others) == len(connectors):
        rule = "is not in charge: --kv-transfer-config must name NixlConnector, with no module path"
        raise RuntimeError(f"{_STRICT}'s connector {rule}, and names {', '.join(others) or 'no connector'}")
    line = "kvpack %s is loaded: mode %s, vLLM %s, connector %s"
    logger.info(line, kvpack.__version__, mode, vllm.__version__, ", ".join(connectors) or "none")
    for name in others if current_platform.is_cpu() else ():
        hazard = f"does not see what the connector {name} loads, and plain rows in this server's packed cache"
        if mode == "strict":
            raise RuntimeError(f"{_STRICT} {hazard} give wrong answers")
        remedy = "Let only CPU servers like this one fill it, or use NixlConnector."
        logger.warning("kvpack %s give wrong answers. %s", hazard, remedy)
    if mode == "untested":
        line = "kvpack supports vLLM %s. On %s its connector does what it can, and names what it cannot."
        logger.warning(line, SUPPORTED, vllm.__version__)
