"""Which model a worker runs: digests of its weights and adapters, its configuration and its rotary tables.

Tensors are digested as the checkpoint gives them, before ranks divide them or anything repacks them.
"""

import functools
import hashlib
import json
import math
import os
import pkgutil
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch

from .compat import replace_method

# The name of the model's own weights among those of its adapters.
BASE = ""
# These are measured with the cache, and may differ.
_CACHE_SCALE = re.compile(r"[._](k|v|kv|q|prob)_(scale|zero_point)$")
_NO_EFFECT_ON_THE_CACHE = re.compile(
    r"^(_|output_|return_|architectures|auto_map)|name_or_path|version|token_id|label|dtype|quantiz|compression"
    r"|max_(position|seq|length|model_len)|cache|dropout|initializer"
)
_ADAPTER_KEYS = ("r", "lora_alpha", "use_rslora", "alpha_pattern", "rank_pattern")
_ROTARY_POSITIONS = (1, 29, 251, 2039)
_RUN_WORDS = 511  # unlike any row's length, so that exchanged columns cross the edges of runs
_models: dict[int, "Model"] = {}  # by the id of their ModelConfig


def of(config: Any) -> "Model":
    """A loader that passes vLLM's own by leaves one whose weights are unknown."""
    return _models.get(id(config.model_config)) or Model(config, torch.nn.Module())


class Model:
    def __init__(self, config: Any, module: Any) -> None:
        self._config, self._module, self._tensors = config, module, dict[str, bytes]()
        self.updates = 0  # it rises with each tensor that is loaded
        # Digests by name: of the adapters as last loaded, and of all that the scheduler has yet to hear of.
        self._adapters, self.news = dict[str, str](), dict[str, str]()
        self._lora_manager: Any = None
        self.update_sizes: dict[object, float] = {}  # the tensors in each trainer's last update

    def digest(self) -> str:
        """Empty if the weights are unknown."""
        return _digest_of_all(self._tensors) if self._tensors else ""

    def adapter(self, request: Any) -> str:
        """The digest of the weights with which this worker would run the request's adapter."""
        is_loaded = self._lora_manager and request.lora_int_id in self._lora_manager.list_adapters()
        held = self._adapters.get(request.lora_name) if is_loaded and not request.load_inplace else None
        return held or _digest_of_adapter(self._config, request)

    def rotary_tables(self) -> dict[str, list[float]]:
        """Of each: the order of its pairs, which half LongRoPE uses, and a few rows."""
        tables = {}
        for path, module in self._module.named_modules(remove_duplicate=False):
            for name, table in module.named_buffers(path, recurse=False):
                if "cos_sin" in name:
                    flags = [float(getattr(module, flag, 0)) for flag in ("is_neox_style", "use_long_rope")]
                    rows = table[[at for at in _ROTARY_POSITIONS if at < len(table)]]
                    tables[name] = flags + torch.real(rows).flatten().tolist()
        return tables

    def digesting(self, weights: Iterable[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
        for name, tensor in weights:
            self.updates += 1
            if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or tensor.is_meta:
                self._tensors[name] = os.urandom(8)
            elif name in self._tensors and tensor.isnan().any():  # a sparse update keeps what it marks so
                self._tensors[name] += _digest(tensor)
            elif not _CACHE_SCALE.search(name):
                self._tensors[name] = _digest(tensor)
            yield name, tensor

    def note_adapter(self, manager: Any, request: Any) -> None:
        if manager._adapter_manager.model is self._module:
            self._lora_manager, name = manager, request.lora_name
            self._adapters[name] = self.news[name] = _digest_of_adapter(self._config, request)

    def forget_weights(self) -> None:
        self._tensors = dict.fromkeys(self._tensors, os.urandom(8))
        self.updates += 1


def leaves(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """Of a model's configuration, those that may change its cache."""
    if isinstance(value, dict | list | tuple):
        for key, each in value.items() if isinstance(value, dict) else enumerate(value):
            yield from leaves(each, f"{path}.{key}".removeprefix(".").removeprefix("text_config."))
    elif isinstance(value, str | int | float | None) and not _NO_EFFECT_ON_THE_CACHE.search(path):
        yield path, value


def watch(config: Any, model_config: Any, module: Any) -> None:
    """Before its weights are loaded."""
    model = _models[id(model_config)] = Model(config, module)
    load = module.load_weights
    module.load_weights = lambda weights, *args, **kwargs: load(model.digesting(weights), *args, **kwargs)
    worker = pkgutil.resolve_name("vllm.v1.worker.gpu_worker:Worker")
    for name, count in {"reload_weights": 1, "finish_weight_update": 0, "reset_weights": math.inf}.items():
        if hasattr(worker, name):  # the last is from 0.32
            replace_method(worker, name, functools.partial(_update, count))
    replace_method(worker, "update_weights", _update_by_name)
    replace_method(worker, "sleep", _sleep)
    adapters = pkgutil.resolve_name("vllm.lora.worker_manager:WorkerLoRAManager")
    replace_method(adapters, "_load_adapter", _load_adapter)


def _load_adapter(stock: Any, manager: Any, lora_request: Any) -> Any:
    adapter = stock(manager, lora_request)
    for model in _models.values():
        model.note_adapter(manager, lora_request)
    return adapter


def _sleep(stock: Any, worker: Any, level: int = 1) -> Any:
    """Level 2 discards the weights."""
    return _update(math.inf if level > 1 else 0, stock, worker, level)


def _update_by_name(stock: Any, worker: Any, update_info: Any) -> Any:
    """From 0.34 an empty list of names stands for that trainer's last one."""
    info, sizes = update_info if isinstance(update_info, dict) else {}, of(worker.vllm_config).update_sizes
    if names := info.get("names"):
        sizes[info.get("src")] = len(names)
    count = math.inf if names is None else sizes.get(info.get("src"), math.inf)
    return _update(count, stock, worker, update_info)


def _update(count: float, stock: Any, worker: Any, *args: Any, **kwargs: Any) -> Any:
    """Of `count` tensors, a draft model's too. Some ways of updating them pass `load_weights` by."""
    before, is_done = sum(model.updates for model in _models.values()), False
    try:
        result, is_done = stock(worker, *args, **kwargs), True
        return result
    finally:
        if not is_done or sum(model.updates for model in _models.values()) < before + count:
            of(worker.vllm_config).forget_weights()


def _digest(tensor: Any) -> bytes:
    """Of every byte. Summing short runs first is as fast as memory, but misses an exchange within a run."""
    flat = tensor.detach().contiguous().flatten().view(torch.uint8)
    flat = flat.clone() if flat.storage_offset() % 8 else flat
    whole = len(flat) - len(flat) % (8 * _RUN_WORDS)
    digest = hashlib.sha256(flat[whole:].cpu().numpy())
    if whole:
        digest.update(flat[:whole].view(torch.int64).view(-1, _RUN_WORDS).sum(dim=1).cpu().numpy())
    return digest.digest()


def _digest_of_all(digests: dict[str, Any]) -> str:
    return hashlib.sha256(repr(sorted(digests.items())).encode()).hexdigest()[:16]


def _digest_of_adapter(config: Any, request: Any) -> str:
    folder = Path(pkgutil.resolve_name("vllm.lora.utils:get_adapter_absolute_path")(request.lora_path))
    if not (path := folder / "adapter_config.json").is_file():  # it was given as tensors
        return os.urandom(8).hex()
    digests = {key: value for key, value in json.loads(path.read_text()).items() if key in _ADAPTER_KEYS}
    digests["applied to"] = sorted(getattr(config.lora_config, "target_modules", None) or ())
    for path in folder.glob("adapter_model.*"):
        digests[path.name] = _digest(torch.from_file(str(path), size=path.stat().st_size, dtype=torch.uint8))
    return _digest_of_all(digests)
