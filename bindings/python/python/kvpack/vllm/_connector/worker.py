"""The wrapper's part in a worker. At startup it puts together all that this release of vLLM allows."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from .._adapter import cache, handshake, names, transfers
from .._adapter.hash import Unhasher
from .._adapter.notices import Notifier
from .._fixes import jit_monitor, unshared_buffer
from .._handoff.admission import obstacle
from .._handoff.echo import Echo
from .._handoff.receiver import Receiver
from .._handoff.report import log_layout_once, logger
from .._handoff.sender import Sender, make_sender
from .._handoff.settings import BadSetting
from .._handoff.sides import Group, Server
from . import protections as off
from .part import Part


class Worker(Part):
    _own: Server | None = None
    _sender: Sender | None = None
    _describe_buffer: Callable[[str], object] | None = None  # if it is in shared memory
    _receiver: Receiver | None = None
    _arrivals: names.Arrivals | None = None
    _has_started = False
    _echo: Echo | None = None
    _doomed: frozenset[str] = frozenset()

    def register_kv_caches(self, kv_caches: dict[str, Any]) -> None:
        if self._off:  # kvpack would not be asked for the handshake
            super().register_kv_caches(kv_caches)
            return
        self._groups, self._caches, shared = list[Group](), kv_caches, None
        shares = self._settings.same_host and not self._settings.pushes
        with self._off.setting_up(off.HYBRIDS):
            self._groups = cache.read_groups(self._cache_config)
        with self._off.setting_up(off.HOST_BUFFER):
            host = names.HostBuffer.of(self.connector_worker)
            shared = unshared_buffer.install(host, kv_caches, cache.read_groups(self._cache_config), shares)
        super().register_kv_caches(kv_caches)
        with self._off.setting_up(*off.IN_WORKER):
            self._own = cache.read_server(self._config, self._settings, kv_caches, self._groups)
            if shared:
                self._describe_buffer = functools.partial(shared.describe, self._own, host.host_xfer_buffers)
            if off.HOST_BUFFER not in self._off:
                self._own = replace(self._own, host_buffers=host.host_xfer_buffers)
                with self._off.setting_up(off.HOST_BUFFER), jit_monitor.unwatched():
                    buffers = host.host_xfer_buffers, host.host_buffer_kv_cache_layout
                    self._sender = make_sender(self._own, host.device_kv_caches, *buffers)

    def set_host_xfer_buffer_ops(self, stock: Any) -> None:
        super().set_host_xfer_buffer_ops(self._sender.in_place_of(stock) if self._sender else stock)

    def get_handshake_metadata(self) -> Any:
        """vLLM asks at startup, and again after a sleep or a weight update, when it has encoded it afresh."""
        payload, packed = super().get_handshake_metadata(), self._sender.packed if self._sender else {}
        layers, is_first = self._own.layers if self._own else {}, payload and not self._has_started
        # A GPU that pushes shakes hands too, but with the server that receives, which decides for itself.
        may_push = self._settings.pushes and self._config.kv_transfer_config.is_kv_producer
        if is_first and self._own and (layers or not may_push):
            with self._off.setting_up(off.PEERS, *([off.CONVERSION] if layers else [])):
                self._guard(handshake.with_vllms_fields(self._own, handshake.decode(payload)))
        if payload and self._own:
            with self._off.setting_up(off.ANNOUNCEMENT):
                own = replace(self._own, converts=bool(self._arrivals))
                handshake.announce(payload, own, packed, self._describe_buffer)
        if packed and off.ANNOUNCEMENT in self._off:
            raise BadSetting(f"kvpack_send_layout cannot be announced: {self._off[off.ANNOUNCEMENT]}")
        if is_first:
            self._has_started = True
            self._off.announce(self._settings.mode)
            if self._describe_buffer:
                logger.info("kvpack shares the host buffer with this user's decoders on this host")
            elif self._settings.same_host and not (self._arrivals and self._own and self._own.pairs_blocks):
                why = "this server neither pulls blocks into a CPU's cache nor offers a host buffer"
                logger.warning("kvpack_same_host has no effect, since %s", why)
            self._count_kvpack_info(packed or layers)
        return payload

    def _guard(self, own: Server) -> None:
        """This server's own handshake has shown which fields a peer's will have."""
        nixl, unhasher, arrivals, notices = self.connector_worker, None, None, None
        with self._off.setting_up(off.STOCK_DTYPE):
            unhasher = Unhasher(self._config, own, set(cache.read_backends(self._config).values()))
        if own.layers and not (own.block_size and own.blocks_per_id):
            self._off[off.BLOCK_SIZE] = "vLLM's handshake does not tell it as kvpack knows"
        if not (why := obstacle(own)):
            with self._off.setting_up(off.CONVERSION if own.layers else off.UNPACKING):
                self._require("get_transfer_results")
                arrivals = transfers.check_arrivals(nixl, own)
        elif own.layers:  # a GPU says why only if it meets a CPU
            self._off[off.CONVERSION] = why
        if arrivals and own.pairs_blocks and self._settings.same_host:
            with self._off.setting_up(off.SAME_HOST):
                notices = Notifier.check(nixl)

        receiver = Receiver(own, self._report, converts=bool(arrivals), reads_shared=bool(notices))
        transfers.intercept_handshakes(nixl, receiver, unhasher)
        # Only now that peers are checked is it safe to keep vLLM from its own checks and packing.
        self._receiver, self._arrivals = receiver, arrivals
        with self._off.setting_up(off.PACKED_PEERS):
            transfers.disguise_peers(names.Agents.of(nixl), receiver)
        with self._off.setting_up(off.QUIET_REFUSALS):
            transfers.quiet_refusals(names.Failures.of(nixl), receiver)
        if arrivals:
            transfers.intercept_arrivals(arrivals, receiver)
            if own.pairs_blocks:
                transfers.intercept_reads(nixl, receiver, Notifier(nixl, receiver) if notices else None)
            if own.settings.pushes:
                transfers.intercept_pushes(names.Pushes.of(nixl), receiver)
            if own.host_buffers:
                unshared_buffer.leave_to_the_conversion(names.HostBuffer.of(nixl), receiver)
            for form in own.layers.values():
                log_layout_once(form.layout)

    def start_load_kv(self, *args: Any, **kwargs: Any) -> None:
        metadata = self._get_connector_metadata()
        if echo := getattr(metadata, "kvpack_echo", None):
            self._echo, self._doomed = echo.aggregate(self._echo or Echo()), self._doomed | echo.failed
            for blocks in echo.to_wipe:
                if self._receiver and self._receiver.converts:
                    self._receiver.wipe(blocks)
            if echo.to_copy:
                echo.copy_blocks(self._groups, self._caches, self._cache_config.num_blocks)
        if self._receiver:
            self._receiver.loads |= getattr(metadata, "kvpack_loads", {})
            if self._arrivals and not self._receiver.own.pairs_blocks:
                transfers.note_blocks(metadata, self._receiver)
        super().start_load_kv(*args, **kwargs)

    def get_finished(self, finished_req_ids: set[str]) -> Any:
        """The older way to ask, which would pass the next method by."""
        if not hasattr(super(), "get_transfer_results"):
            return super().get_finished(finished_req_ids)
        results = self.get_transfer_results(finished_req_ids)
        return results.finished_sending, results.finished_recving

    def get_transfer_results(self, *args: Any, **kwargs: Any) -> Any:
        results, receiver = super().get_transfer_results(*args, **kwargs), self._receiver
        for request in results.finished_recving if receiver else ():
            has_arrived = request not in results.failed_recving
            with jit_monitor.unwatched():  # a GPU compiles its kernel for each kind of CPU that it meets
                is_ready = receiver and receiver.finish(request, has_arrived)
            if is_ready != has_arrived and self._arrivals:
                results.failed_recving.add(request)
                self._arrivals.xfer_stats.record_failed_transfer()
        if receiver:
            results.finished_recving |= receiver.ready
            receiver.ready.clear()
        if self._doomed:
            results.finished_recving |= self._doomed
            results.failed_recving |= self._doomed
            self._doomed = frozenset()
        return results

    def build_connector_worker_meta(self) -> Any:
        echo, self._echo = self._echo, None
        return echo or super().build_connector_worker_meta()
