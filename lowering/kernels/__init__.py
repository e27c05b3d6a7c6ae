"""The lowerings of Suture's own ops, which passes put in place of standard ones. Importing a module registers them."""

from . import attention, rows
from .cpu import channels_last, winograd

__all__ = ["attention", "channels_last", "rows", "winograd"]
