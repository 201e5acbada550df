"""Pure functions from samples to summary tables."""
