"""Devices, weights in memory, executables, sessions and training."""
