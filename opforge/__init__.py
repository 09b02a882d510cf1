"""Write a tensor op once; run it, checked, on any backend."""

from pathlib import Path

if not (Path(__file__).parent / "_data").is_dir():
    # In a checkout, the subpackages are this folder's siblings.
    __path__.append(str(Path(__file__).parent.parent))

from .generator.errors import OpError, Unsupported

__all__ = ["OpError", "Unsupported"]
