"""`gemmgate bench`."""

from gemmgate.model.errors import GemmgateError


def command() -> int:
    """Not built yet."""
    raise GemmgateError("bench is not built yet")
