"""`gemmgate tune`."""

from gemmgate.model.errors import GemmgateError


def command() -> int:
    """Not built yet."""
    raise GemmgateError("tune is not built yet")
