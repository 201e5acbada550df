"""File formats in, tables out. A reader knows its format and nothing else."""
