"""A store that moves plain blocks in each of the ways that vLLM's connectors do, and a model to go with it.

It holds one prompt, by layer and by each block's place in that.
"""

from dataclasses import dataclass, field

import torch
from caches import convolution_after, matrices_after, parts_of, transposed
from engine import write_by_vllm
from hand_offs import rows
from vllm.distributed.kv_transfer.kv_connector.v1 import base
from vllm.v1.kv_cache_interface import MambaSpec

import kvpack

BLOCK, HELD = 64, {}


@dataclass
class Work(base.KVConnectorMetadata):
    loads: dict = field(default_factory=dict)  # each request's tables and tokens
    saves: dict = field(default_factory=dict)


class ToyStore(base.KVConnectorBase_V1, base.SupportsHMA):
    def __init__(self, vllm_config, role, kv_cache_config):
        super().__init__(vllm_config, role, kv_cache_config)
        self._config = self._settings = keys = self._kv_transfer_config.kv_connector_extra_config
        self.loads, self.saves, self.has = keys.get("loads"), keys.get("saves"), keys.get("has", 0)
        self._work, self._late_loads, self._late_saves, self._requests = Work(), {}, {}, {}
        self.errors, self.failed, self.is_slow = set(), set(), False
        groups = kv_cache_config.kv_cache_groups
        self._group = {name: at for at, group in enumerate(groups) for name in group.layer_names}

    def bind_gpu_block_pool(self, pool):
        self.pool = pool

    def get_num_new_matched_tokens(self, request, num_computed_tokens):
        self._requests[request.request_id] = request
        count = 0 if request.num_preemptions or getattr(request, "has_loaded", 0) else self.has
        count = max(0, count - num_computed_tokens)
        return count, bool(count) and self.loads == "later"

    def update_state_after_alloc(self, request, blocks, num_external_tokens):
        if num_external_tokens:
            request.has_loaded, self._work.loads[request.request_id] = True, (self._tables(request), self.has)

    def _tables(self, request):
        return self._kv_cache_manager.get_block_ids(request.request_id)

    def build_connector_meta(self, scheduler_output):
        for name, count in scheduler_output.num_scheduled_tokens.items():
            request = self._requests[name]
            if (
                self.saves != "at-the-end"
                and request.num_computed_tokens + count == request.num_prompt_tokens
            ):
                self._work.saves[name] = self._tables(request), request.num_prompt_tokens
        work, self._work = self._work, Work()
        return work

    def request_finished_all_groups(self, request, block_ids):
        if self.saves == "at-the-end":
            self._work.saves[request.request_id] = block_ids, request.num_computed_tokens
        return self.saves in ("later", "at-the-end"), None

    def save_from_the_pool(self, blocks, num_tokens):
        self.pool.touch([self.pool.blocks[block] for block in blocks])
        self._work.saves["no request"] = [blocks], num_tokens

    def register_kv_caches(self, kv_caches):
        self.caches = kv_caches
        for cache in kv_caches.values():
            if self._config.get("registers") == "by pinning":
                cache.zero_()
            elif self._config.get("registers") == "by moving":
                cache.set_(cache.new_empty(cache.shape))

    def _places(self, name, tables, num_tokens):
        is_state = self.caches[name].shape[2] == 1
        table = tables[self._group[name]][: 1 if is_state else -(-num_tokens // BLOCK)]
        return [(at, block) for at, block in enumerate(table) if block]

    def _load(self, names, loads):
        for name in names:
            for load in loads.values():
                for at, block in self._places(name, *load):  # also those of the prefix cache
                    self.caches[name][block] = HELD[name, at]

    def _save(self, names, saves, cache=None):
        for name in names:
            for save in saves.values():
                for at, block in self._places(name, *save):
                    HELD[name, at] = (self.caches[name] if cache is None else cache)[block].clone()

    def start_load_kv(self, forward_context, **_):
        work = self._get_connector_metadata()
        if self.loads == "at-once":
            self._load(self.caches, work.loads)
        self._late_loads |= work.loads if self.loads == "later" else {}
        self._late_saves |= work.saves if self.saves in ("later", "at-the-end") else {}

    def wait_for_layer_load(self, layer_name):
        if self.loads == "by-layer":
            self._load([layer_name], self._get_connector_metadata().loads)

    def save_kv_layer(self, layer_name, kv_layer, attn_metadata, **_):
        if self.saves == "by-layer":
            self._save([layer_name], self._get_connector_metadata().saves, kv_layer)

    def wait_for_save(self):
        if self.saves == "at-once":
            self._save(self.caches, self._get_connector_metadata().saves)

    def get_transfer_results(self, finished_req_ids):
        """A late save reads its blocks at the last moment that vLLM allows."""
        self._ended = getattr(self, "_ended", set()) | finished_req_ids
        if self.is_slow:
            return base.KVConnectorTransferResults()
        saves = {name: self._late_saves.pop(name) for name in self._late_saves.keys() & self._ended}
        loads, self._late_loads = self._late_loads, {}
        self._load(self.caches, loads)
        self._save(self.caches, saves)
        return base.KVConnectorTransferResults(set(saves), set(loads), set(loads) if self.failed else set())

    def get_block_ids_with_load_errors(self):
        errors, self.errors = self.errors, set()
        return errors


class OffloadingConnector(ToyStore):
    """vLLM's own does not start on a CPU without a plugin."""


class WithPeers(ToyStore):
    def get_handshake_metadata(self):
        return None


def tokens_of(cache, table, layout):
    blocks = cache[table]
    if layout != "plain":
        kvpack.unpack(blocks, range(len(table)), layout=layout)
    return blocks.transpose(1, 2).flatten(0, 1)


def forward(node, scheduled):
    """As vLLM's layers do: a layer writes its new tokens, waits for its load, attends, and is saved."""
    requests = [node.scheduler.requests[name] for name in scheduled.num_scheduled_tokens]
    layers = node.scheduler.vllm_config.compilation_config.static_forward_context
    for name, cache in node.caches.items() if requests else ():
        group, spec = next((at, it[name]) for at, it in enumerate(node.layers._specs) if name in it)
        layout = "plain"
        if layers[name].get_attn_backend().get_name() == "CPU_ATTN":
            layout = kvpack.vllm_layout(cache.dtype, block_size=BLOCK, key_dim=cache.shape[3] // 2)
        assert layers[name].kv_cache is cache
        steps = []
        for request in requests:
            table = node.scheduler.kv_cache_manager.get_block_ids(request.request_id)[group]
            end = request.num_computed_tokens
            steps.append((request, table, end - scheduled.num_scheduled_tokens[request.request_id], end))
            request.first_computed = getattr(request, "first_computed", steps[-1][2])
        if isinstance(spec, MambaSpec):
            for step in steps:
                _recur(node, cache, spec, *step)
            continue
        for _, table, start, end in steps:
            tokens, new = torch.arange(start, end), rows(cache.shape[3])[start:end].to(cache.dtype)
            blocks = torch.tensor(table)[tokens // BLOCK]
            if layout == "plain":
                cache[blocks, :, tokens % BLOCK] = new
            else:
                write_by_vllm(cache, new, blocks * BLOCK + tokens % BLOCK, layout)
        node.worker.wait_for_layer_load(name)
        for request, table, _, end in steps:
            first = BLOCK * table.count(0)
            if not tokens_of(cache, table, layout)[first:end].equal(
                rows(cache.shape[3])[first:end].to(cache.dtype)
            ):
                request.wrong_reads = getattr(request, "wrong_reads", 0) + 1
        node.worker.save_kv_layer(name, cache, None)


def _recur(node, cache, spec, request, table, start, end):
    def matrices_at(tokens):
        is_transposed = node.layers._is_transposed and spec.mamba_type.name == "GDN_ATTN"
        return transposed(matrices_after(tokens)) if is_transposed else matrices_after(tokens)

    convolution, matrices = (part[table[-1]] for part in parts_of(cache, spec))
    if start and not (
        matrices.equal(matrices_at(start)) and (convolution_after(start) == convolution.T).all()
    ):
        request.wrong_reads = getattr(request, "wrong_reads", 0) + 1
    convolution[:], matrices[:] = convolution_after(end)[:, None], matrices_at(end)
