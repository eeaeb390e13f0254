"""One file for each bug of vLLM's that kvpack works around."""
