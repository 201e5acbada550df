"""`gemmgate collectives`."""

from gemmgate.model.errors import GemmgateError


def command() -> int:
    """Not built yet."""
    raise GemmgateError("collectives is not built yet")
