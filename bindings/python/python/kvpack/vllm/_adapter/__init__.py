"""All that depends on a release of vLLM: its private names, and how the releases differ."""
