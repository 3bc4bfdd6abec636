"""Drafters, and what another package needs to add one."""

from ...configs.algorithms import list_speculative_algorithms, register_speculative_algorithm
from ...configs.dialects import FINAL_HIDDEN
from ...kernels.tree import Candidates
from .base import Drafter, Progress, Roots, Setup

__all__ = [
    "FINAL_HIDDEN",
    "Candidates",
    "Drafter",
    "Progress",
    "Roots",
    "Setup",
    "list_speculative_algorithms",
    "register_speculative_algorithm",
]
