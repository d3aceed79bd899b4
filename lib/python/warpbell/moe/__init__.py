"""Mixture-of-experts dispatch and combine for PyTorch. docs/python.md is the manual."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .exchange import Dispatched, Exchange, Routes

__all__ = ["Dispatched", "Exchange", "Routes"]


def __getattr__(name: str) -> Any:
    """The operators load on first use: they need PyTorch 2.11, and warpbell.deep_ep does not."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from . import exchange

    return getattr(exchange, name)
