"""Raises attention to one op. `matching` finds it among small ops, and `operands` and `terms` recover its inputs."""

from .fuse import FuseAttention

__all__ = ["FuseAttention"]
