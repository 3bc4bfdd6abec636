"""Drafters: they catch up with the target and propose the next tree."""
