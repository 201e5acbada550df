from collections.abc import Sequence
from pathlib import Path

from gemmgate.readers.source import File


def claim(files: Sequence[File]) -> list[list[Path]]:
    return []
