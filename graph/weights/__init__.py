"""Handles on weights, the files behind them, and graphs apart from their weights."""
