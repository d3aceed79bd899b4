"""warpbell.deep_ep, under the name that frameworks import."""

from warpbell.deep_ep import *  # noqa: F403

__version__ = "2.1.0"  # of the interface
