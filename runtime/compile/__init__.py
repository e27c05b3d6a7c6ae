"""Executables: making, keeping and describing them."""
