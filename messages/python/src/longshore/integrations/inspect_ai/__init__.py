"""The sandbox type `longshore` for Inspect, which finds this module by its entry point.

Task(..., sandbox=("longshore", "python:3.13"))
"""

from ._environment import LongshoreSandboxEnvironment

__all__ = ["LongshoreSandboxEnvironment"]
