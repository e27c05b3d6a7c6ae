"""Rewrites that pay on a CPU."""
