"""`gemmgate check`."""

from gemmgate.model.errors import GemmgateError


def command() -> int:
    """Not built yet."""
    raise GemmgateError("check is not built yet")
