"""Joins readers, analysis and verdict into `analyze` and `compare`."""
