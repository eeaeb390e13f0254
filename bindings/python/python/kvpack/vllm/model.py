"""Which model a worker runs: digests of its weights and adapters, its configuration and its rotary tables.

Tensors are digested as the checkpoint gives them, before ranks divide them or anything repacks them.
"""

import hashlib
import json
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
    r"|max_(position|seq|length)|cache|dropout|initializer"
)
_ROTARY_POSITIONS = (1, 29, 251, 2039)
_RUN_WORDS = 511  # unlike any row's length, so that exchanged columns land in other runs
_models: dict[int, "Model"] = {}  # by the id of their ModelConfig


def of(config: Any) -> "Model":
    """A loader that passes vLLM's own by leaves one whose weights are unknown."""
    return _models.get(id(config.model_config)) or Model(config.model_config, torch.nn.Module())


class Model:
    def __init__(self, model_config: Any, module: Any) -> None:
        self._config, self._module, self._tensors = model_config, module, dict[str, bytes]()
        self.updates = 0  # it rises with each tensor that is loaded
        # Digests by name: of the adapters as last loaded, and of all that the scheduler has yet to hear of.
        self._adapters, self.news = dict[str, str](), dict[str, str]()
        self._lora_manager: Any = None

    def digest(self) -> str:
        """Empty if the weights are unknown."""
        return _digest_of_all(self._tensors) if self._tensors else ""

    def adapter(self, request: Any) -> str:
        """The digest of the weights with which this worker would run the request's adapter."""
        is_loaded = self._lora_manager and request.lora_int_id in self._lora_manager.list_adapters()
        held = self._adapters.get(request.lora_name) if is_loaded and not request.load_inplace else None
        return held or _digest_of_adapter(request)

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

    def load_weights(self, stock: Any, weights: Iterable[tuple[str, Any]], *args: Any, **kwargs: Any) -> Any:
        return stock(self._digesting(weights), *args, **kwargs)

    def _digesting(self, weights: Iterable[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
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
            self._adapters[name] = self.news[name] = _digest_of_adapter(request)

    def forget_weights(self) -> None:
        self._tensors = dict.fromkeys(self._tensors, os.urandom(8))
        self.updates += 1


def read_config(model_config: Any) -> dict[str, Any]:
    def leaves(path: str, value: Any) -> Iterator[tuple[str, Any]]:
        if isinstance(value, dict | list | tuple):
            for key, each in value.items() if isinstance(value, dict) else enumerate(value):
                yield from leaves(f"{path}.{key}".removeprefix("."), each)
        elif isinstance(value, str | int | float | None) and not _NO_EFFECT_ON_THE_CACHE.search(path):
            yield path, value

    return dict(leaves("", model_config.hf_text_config.to_dict()))


def initialize(stock: Any, *, vllm_config: Any, **options: Any) -> Any:
    """In place of the function with which vLLM's loaders make a model, before they load its weights."""
    module = stock(vllm_config=vllm_config, **options)
    if vllm_config.kv_transfer_config and hasattr(module, "load_weights"):
        model_config = options.get("model_config") or vllm_config.model_config
        model = _models[id(model_config)] = Model(model_config, module)
        replace_method(module, "load_weights", model.load_weights)
        adapters = pkgutil.resolve_name("vllm.lora.worker_manager:WorkerLoRAManager")
        replace_method(adapters, "_load_adapter", _load_adapter)
        for update in ("reload_weights", "update_weights"):
            replace_method(pkgutil.resolve_name("vllm.v1.worker.gpu_worker:Worker"), update, _update_weights)
    return module


def _load_adapter(stock: Any, manager: Any, lora_request: Any) -> Any:
    adapter = stock(manager, lora_request)
    for model in _models.values():
        model.note_adapter(manager, lora_request)
    return adapter


def _update_weights(stock: Any, worker: Any, *args: Any, **kwargs: Any) -> Any:
    """Weights that come in a kernel's own format pass `load_weights` by, a draft model's too."""
    before = [model.updates for model in _models.values()]
    try:
        return stock(worker, *args, **kwargs)
    finally:
        if before == [model.updates for model in _models.values()]:
            of(worker.vllm_config).forget_weights()


def _digest(tensor: Any) -> bytes:
    """Of every byte. Summing short runs first makes it as fast as memory."""
    flat = tensor.detach().contiguous().flatten().view(torch.uint8)
    flat = flat.clone() if flat.storage_offset() % 8 else flat
    whole = len(flat) - len(flat) % (8 * _RUN_WORDS)
    digest = hashlib.sha256(flat[whole:].cpu().numpy())
    if whole:
        digest.update(flat[:whole].view(torch.int64).view(-1, _RUN_WORDS).sum(dim=1).cpu().numpy())
    return digest.digest()


def _digest_of_all(digests: dict[str, bytes]) -> str:
    return hashlib.sha256(repr(sorted(digests.items())).encode()).hexdigest()[:16]


def _digest_of_adapter(request: Any) -> str:
    folder = Path(pkgutil.resolve_name("vllm.lora.utils:get_adapter_absolute_path")(request.lora_path))
    config = json.loads((folder / "adapter_config.json").read_text())
    digests = {key: repr(config.get(key)).encode() for key in ("r", "lora_alpha", "use_rslora")}
    for path in folder.glob("adapter_model.*"):
        digests[path.name] = _digest(torch.from_file(str(path), size=path.stat().st_size, dtype=torch.uint8))
    return _digest_of_all(digests)
