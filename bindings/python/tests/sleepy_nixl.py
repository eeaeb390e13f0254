"""Lets NIXL's progress thread sleep while it is idle, so that many agents fit on a few cores.

By default it spins. Without it, an idle server would not answer a read.
"""

import sys

from vllm.distributed.kv_transfer.kv_connector.v1.nixl import base_worker


def install():
    config = base_worker.nixl_agent_config
    bindings = sys.modules[config.__module__].nixlBind
    make_agent = bindings.nixlAgent

    def sleepy_agent(name, options):
        options.pthrDelay = 100_000  # microseconds, and a message wakes it sooner
        return make_agent(name, options)

    bindings.nixlAgent = sleepy_agent
    base_worker.nixl_agent_config = lambda **options: config(**options | {"num_threads": 0})
