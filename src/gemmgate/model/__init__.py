"""The values that pass between the parts, and how they are stored."""
