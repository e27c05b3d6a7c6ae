"""Weights on devices."""
