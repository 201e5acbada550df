"""Pure functions from two runs to a verdict. The method is in docs/verdict.md."""
