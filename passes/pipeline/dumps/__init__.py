"""Shows what each pass did: a folder of graphs and listings, and a page about them."""

from .folder import Dump

__all__ = ["Dump"]
