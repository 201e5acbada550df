"""What a report says, one module per subject, in blocks that any output can render."""
