"""Rewrites that pay on a GPU."""
