"""`gemmgate profile`."""

from gemmgate.model.errors import GemmgateError


def command() -> int:
    """Not built yet."""
    raise GemmgateError("profile is not built yet")
