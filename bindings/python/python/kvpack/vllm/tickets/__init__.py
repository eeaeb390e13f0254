"""Lets a decoder use a transfer only if the blocks held the request's own tokens for the whole of it.

A ticket (`kv_transfer_params`) names blocks that vLLM frees at the first read or when their lease ends, and
nothing ties it to a prompt. Alone, vLLM answers a second, late or misrouted one from another request's cache.
"""
