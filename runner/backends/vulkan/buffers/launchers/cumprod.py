"""Running products, whose shader takes the place of the running sums'."""

from .cumsum import launch

__all__ = ["launch"]
