"""What the parts of NIXL's wrapper share. Each comes before vLLM's connector among the wrapper's bases."""

from typing import Any

from .._handoff.settings import Settings
from .metrics import Metrics
from .protections import IN_SCHEDULER, IN_WORKER, Protections


class Part(Metrics):
    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        keys = vllm_config.kv_transfer_config.kv_connector_extra_config
        self._settings = Settings(self.kvpack_mode, keys, pushes="Push" in type(self).__name__)
        self._config, self._cache_config, self._off = vllm_config, kv_cache_config, Protections()
        super().__init__(vllm_config, role, kv_cache_config)
        self._report = self._kvpack_report
        # If vLLM lacks the methods in which a role is set up, this is the last chance to say so.
        if role.name == "WORKER":
            with self._off.setting_up(*IN_WORKER):
                self._require("register_kv_caches", "get_handshake_metadata")
        else:
            with self._off.setting_up(*IN_SCHEDULER):
                self._require("bind_kv_cache_manager")
        self._off.announce(self._settings.mode)

    def _require(self, *methods: str) -> None:
        """An override of a method that vLLM no longer has would never be called."""
        for method in methods:
            getattr(super(), method)
