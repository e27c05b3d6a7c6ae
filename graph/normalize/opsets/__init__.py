"""Brings ops written for an old opset to the form that they have at MIN_OPSET."""

from . import attributes, behavior, removed, scan
from .registry import has_upgrade, upgrade_opset

__all__ = ["attributes", "behavior", "has_upgrade", "removed", "scan", "upgrade_opset"]
