"""Did this change make my GEMMs or collectives slower or wrong, and why?"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from gemmgate.measure.tuning.online import tuning
    from gemmgate.model.comparison import Comparison
    from gemmgate.model.errors import GemmgateError
    from gemmgate.model.run import Run
    from gemmgate.pipeline.api import analyze, compare

__version__ = "0.1.0"
__all__ = ["Comparison", "GemmgateError", "Run", "analyze", "compare", "tuning"]

# Imported on first use, so that `--help` loads neither Polars nor PyTorch.
_HOMES = {
    "Comparison": "gemmgate.model.comparison",
    "GemmgateError": "gemmgate.model.errors",
    "Run": "gemmgate.model.run",
    "analyze": "gemmgate.pipeline.api",
    "compare": "gemmgate.pipeline.api",
    "tuning": "gemmgate.measure.tuning.online",
}


def __getattr__(name: str) -> Any:
    if name == "testing":
        return import_module("gemmgate.testing")
    if name in _HOMES:
        return getattr(import_module(_HOMES[name]), name)
    raise AttributeError(f"module 'gemmgate' has no attribute {name!r}")
