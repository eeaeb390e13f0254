"""All that NIXL does for a peer whose blocks come through shared memory: it tells the peer to free them.

vLLM's own read is passed by. The check of a ticket stands in for its check of the lease, and the seal for its
check that the peer has not registered its memory anew.
"""

import time
from typing import Any, cast

from .._handoff.receiver import Receiver
from .._handoff.same_host import SameHostConversion
from . import names


class Notifier:
    @staticmethod
    def check(nixl: object) -> names.Notices:
        """Changes nothing, and shows that vLLM has all that this needs."""
        names.Agent.of(), names.RemoteRequest.of()
        return names.Notices.of(nixl)

    def __init__(self, nixl: object, receiver: Receiver) -> None:
        self._worker, self._arrivals = names.Notices.of(nixl), names.Arrivals.of(nixl)
        self._receiver, agents = receiver, names.Agents.of(nixl)
        stock = agents.add_remote_agent

        def add_agent(agent: names.Agent, *args: Any, **kwargs: Any) -> object:
            """vLLM's own would plan reads, and refuse the peers for which it cannot."""
            if isinstance(receiver.peers.get(agent.engine_id), SameHostConversion):
                return self._worker.nixl_wrapper.add_remote_agent(agent.agent_metadata)
            return stock(agent, *args, **kwargs)

        agents.add_remote_agent = add_agent

    def is_connected(self, engine_id: str) -> bool:
        """A peer that has ended is forgotten, since another may have started under its id."""
        conversion, agents = self._receiver.peers.get(engine_id), self._worker._remote_agents
        if (
            engine_id in agents
            and isinstance(conversion, SameHostConversion)
            and conversion.let_go_if_ended()
        ):
            self._arrivals._cleanup_remote_engine(engine_id, log_eviction=False)
        return engine_id in agents

    def end_read(self, request: str, transfer: names.Transfer) -> None:
        engine_id, receiver = transfer.remote.engine_id, self._receiver
        if self._worker._recving_metadata.pop(request, None):
            receiver.ready.add(request)
        self._worker._engine_last_active[engine_id] = time.perf_counter()
        peer = receiver.peers[engine_id].peer
        readers = max(1, receiver.own.tensor_ranks // peer.tensor_ranks)  # of each of the peer's ranks
        message = f"{cast(names.RemoteRequest, transfer.remote).request_id}:{readers}".encode()
        for agent in self._worker._remote_agents[engine_id].values():
            try:
                self._worker.nixl_wrapper.send_notif(agent, notif_msg=message)
            except Exception as error:
                receiver.report.not_notified(peer, error)
