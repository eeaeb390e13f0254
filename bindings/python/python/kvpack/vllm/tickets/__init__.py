"""Lets a decoder use a transfer only if the blocks held the request's own tokens for the whole of it."""
