"""The plugin's list of vLLM's names, against the installed vLLM and against the plugin's own code."""

import ast
import inspect
import pkgutil
import re
from functools import partial
from logging import Logger
from pathlib import Path
from queue import Queue

import prometheus_client
import pytest
import torch
import zmq

import kvpack
from kvpack.vllm import _internals, _policies

LISTED = {(owner, name) for owner, _, names in _internals.NAMES for name in names.split()}
MODULES = [path for path in Path(_internals.__file__).parent.glob("*.py") if path.stem != "_policies"]
SOURCE = "".join(path.read_text() for path in MODULES)
# What else the plugin handles. An attribute that is not theirs or its own counts as vLLM's.
OTHER_TYPES = (str, list, set, dict, type, classmethod, partial, Queue, Logger, inspect.Signature)
OTHER_TYPES += (inspect.BoundArguments, torch.Tensor, torch.Generator, zmq.Socket, kvpack.Backend)
OTHER_TYPES += (prometheus_client.Counter, _policies.Policy([], 0, False, None, None))


def defines(owner, name):
    if inspect.isfunction(owner):
        return name in inspect.signature(owner).parameters
    return hasattr(owner, name) or any(
        name in inspect.get_annotations(base) or re.search(rf"self\.{name}( =|:)", inspect.getsource(base))
        for base in getattr(owner, "__mro__", ())
        if base.__module__.startswith("vllm")
    )


def names_used(source):
    """Each (owner, attribute) of vLLM's in the code, where `self._worker.x` is ("worker", "x")."""
    libraries, own, used = {"_internals"}, set(), set()
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Import([ast.alias(module)]) | ast.ImportFrom(str(module)) if re.match("vllm", module):
                used.add((f"import {module}", ""))
            case ast.Import(names) | ast.ImportFrom(names=names, level=0):
                libraries |= {alias.name for alias in names}
            case ast.FunctionDef(name) | ast.AnnAssign(ast.Name(name)):
                own.add(name)
            case ast.Attribute(ast.Name("self"), name, ast.Store()):
                own.add(name)
            case ast.Attribute(value, name) | ast.Call(ast.Name("getattr"), [value, ast.Constant(name), *_]):
                used.add((ast.unparse(value), name))
            case ast.Call(ast.Name("_With"), [value], keywords):
                used |= {(ast.unparse(value), keyword.arg) for keyword in keywords}
    owners, known = {owner for owner, _ in LISTED} - {"self"}, own.union(*map(dir, OTHER_TYPES))
    for path, name in used:
        owner = path.removesuffix("()").split(".")[-1].lstrip("_")
        if "kvpack" in name:  # what the plugin adds to an object
            continue
        if owner in owners or not (name in known or path.split(".")[0] in libraries):
            yield owner, name


def test_vllm_has_each_listed_name():
    rows = [(path, name) for _, path, names in _internals.NAMES for name in names.split()]
    assert [(path, name) for path, name in rows if not defines(pkgutil.resolve_name(path), name)] == []


def test_the_plugin_uses_exactly_the_listed_names():
    assert set(names_used(SOURCE)) == LISTED


@pytest.mark.parametrize(
    "line", ["self._worker.dtype", "alias._remote_agents", "getattr(meta, 'new')", "from vllm.v1 import core"]
)
def test_an_unlisted_name_is_noticed(line):
    assert set(names_used(SOURCE + line)) > LISTED
