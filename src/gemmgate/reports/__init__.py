"""Rendering of runs and comparisons."""
