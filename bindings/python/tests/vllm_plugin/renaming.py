"""Makes a name of vLLM's vanish for kvpack alone, as if a release had renamed it."""

import dataclasses
import pkgutil
import sys
from types import SimpleNamespace

import msgspec

from kvpack.vllm._adapter import handshake, names


def _is_kvpack():
    return sys._getframe(2).f_globals["__name__"].startswith("kvpack.")


class _Without:
    """A module or a class."""

    def __init__(self, owner, name):
        self._owner, self._name = owner, name

    def __getattr__(self, name):
        if name == self._name:
            raise AttributeError(name)
        value = getattr(self._owner, name)
        return value.keys() - {self._name} if name == "__dataclass_fields__" else value


def hide_attribute(monkeypatch, path, hidden):
    owner, resolve = pkgutil.resolve_name(path), pkgutil.resolve_name
    stand_in = SimpleNamespace(resolve_name=lambda at: _Without(owner, hidden) if at == path else resolve(at))
    monkeypatch.setattr(names, "pkgutil", stand_in)
    if not isinstance(owner, type):
        return
    get, put = owner.__getattribute__, owner.__setattr__

    def getattribute(self, name):
        if name == hidden and _is_kvpack():
            raise AttributeError(name)
        return get(self, name)

    def setattribute(self, name, value):
        if not (name == hidden and _is_kvpack()):  # vLLM would never look at the old name
            put(self, name, value)

    monkeypatch.setattr(owner, "__getattribute__", getattribute, raising=False)
    monkeypatch.setattr(owner, "__setattr__", setattribute, raising=False)


def fields_of(path):
    return [field.name for field in dataclasses.fields(pkgutil.resolve_name(path))]


def hide_field(monkeypatch, path, hidden):
    """In every handshake that kvpack decodes."""

    def renamed(message, old, new):
        return (
            {new if key == old else key: value for key, value in message.items()}
            if isinstance(message, dict)
            else message
        )

    codec = SimpleNamespace(
        decode=lambda data: renamed(msgspec.msgpack.decode(data), hidden, "renamed"),
        encode=lambda message: msgspec.msgpack.encode(renamed(message, "renamed", hidden)),
    )
    monkeypatch.setattr(handshake, "msgspec", SimpleNamespace(msgpack=codec))
    hide_attribute(monkeypatch, path, hidden)
