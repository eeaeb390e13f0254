"""Puts the hand-off and the fixes into a server, through the public methods of vLLM's connectors."""
