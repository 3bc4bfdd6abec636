"""Validated, frozen settings, and what is read from checkpoints before any tensor is."""
