"""Hand-offs through vLLM's NIXL connectors: pulled, pushed, or read from shared memory."""
