"""Everything that runs GEMMs, collectives or other programs."""
