"""Runs a graph's nodes through their rules, and cuts it where only the host can go on."""
