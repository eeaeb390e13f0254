"""Installs the plugin in a process, and says once for each server that it is there."""

import functools
import pkgutil
from collections.abc import Iterator, Mapping
from typing import Any, cast

import vllm
from vllm.platforms import current_platform

import kvpack

from .._adapter import names
from .._adapter.releases import SUPPORTED, label
from .._fixes import slow_packer
from .._handoff.report import logger
from .._handoff.settings import STORE_LAYOUT, read_store_layout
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
        if current_platform.is_cpu():
            _wrap_stores(names.Classes.of(), mode)
        _watch(pkgutil.resolve_name("vllm.engine.arg_utils:EngineArgs"), label(mode, vllm.__version__))
    off.announce(mode)


def _load(load_stock: Any, mode: str) -> type:
    from .wrapper import wrap  # only now, so that a server without NIXL never imports that

    return wrap(load_stock(), mode)


def _wrap_stores(factory: names.Classes, mode: str) -> None:
    """vLLM asks this for every connector's class, also by module path and for a MultiConnector's children."""
    stock = getattr(factory.get_connector_class, "without_kvpack", factory.get_connector_class)

    def get_connector_class(config: Any) -> type:
        found: Any = stock(config)
        keys, name = config.kv_connector_extra_config, found.__name__
        if not _is_store(vars(config)):
            for child in keys.get("connectors", ()) if STORE_LAYOUT in keys else ():
                child.setdefault("kv_connector_extra_config", {}).setdefault(STORE_LAYOUT, keys[STORE_LAYOUT])
            return cast(type, found)
        found = vars(found).get("kvpack_stock", found)
        if read_store_layout(keys) == "plain":
            from .wrapper import wrap

            found = wrap(found, mode, is_store=True)
            if name not in _CONNECTORS:  # a MultiConnector finds the class for a child's metrics by its name
                names.Factory.of()._registry[name] = lambda: found
        return cast(type, found)

    vars(get_connector_class)["without_kvpack"] = stock
    factory.get_connector_class = staticmethod(get_connector_class)


def _is_store(config: Mapping[str, Any]) -> bool:
    """A module path bypasses kvpack's NIXL connectors."""
    name, module = config.get("kv_connector"), config.get("kv_connector_module_path")
    return bool(module or name not in (*_CONNECTORS, "MultiConnector"))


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


def _connectors(config: Mapping[str, Any], layout: str | None = None) -> Iterator[tuple[str, str | None]]:
    """Each connector's name, after its module if that is given, and the layout that is stated for it."""
    name, module = config.get("kv_connector"), config.get("kv_connector_module_path")
    keys = config.get("kv_connector_extra_config", {})
    layout = read_store_layout(keys) or layout
    if name and (module or name != "MultiConnector"):
        # NIXL by module path checks no peer, whatever is stated.
        yield f"{module}.{name}" if module else name, None if name in _CONNECTORS else layout
    for child in keys.get("connectors", ()):
        yield from _connectors(child, layout)


@functools.cache
def _greet(mode: str, connectors: tuple[tuple[str, str | None], ...]) -> None:
    unseen = [name for name, layout in connectors if name not in _CONNECTORS and not layout]
    if mode == "strict" and len(unseen) == len(connectors):
        rule = f"--kv-transfer-config must name NixlConnector with no module path, or set {STORE_LAYOUT}"
        named = ", ".join(unseen) or "no connector"
        raise RuntimeError(f"{_STRICT}'s connector is not in charge: {rule}, and names {named}")
    line = "kvpack %s is loaded: mode %s, vLLM %s, connector %s"
    logger.info(line, kvpack.__version__, mode, vllm.__version__, ", ".join(dict(connectors)) or "none")
    for name in unseen if current_platform.is_cpu() else ():
        hazard = f"does not see what the connector {name} loads, and plain rows in this server's packed cache"
        remedy = (
            f'Set {STORE_LAYOUT} to "plain" with an empty store, or to "native" if only like CPUs use it.'
        )
        if mode == "strict":
            raise RuntimeError(f"{_STRICT} {hazard} give wrong answers. {remedy}")
        logger.warning("kvpack %s give wrong answers. %s", hazard, remedy)
    if mode == "untested":
        line = "kvpack supports vLLM %s. On %s its connector does what it can, and names what it cannot."
        logger.warning(line, SUPPORTED, vllm.__version__)
