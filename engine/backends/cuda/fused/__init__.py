"""Kernels that each do the work of several operations, so that a decode step's graph has few nodes.

They exist only in Triton. Without them, the same work is done by the separate operations.
"""

from engine.backends.cuda.fused.interface import SIGNALLED_TOKENS, Fused, Job, MappedChannel, Norm, RopeRows, Sum

__all__ = ["SIGNALLED_TOKENS", "Fused", "Job", "MappedChannel", "Norm", "RopeRows", "Sum"]
