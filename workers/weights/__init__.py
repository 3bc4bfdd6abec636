"""Weights: where they come from, and how each finds its place on a rank by name."""
