"""Where Megatron looks for the events first."""

from warpbell.deep_ep import EventHandle, EventOverlap

__all__ = ["EventHandle", "EventOverlap"]
