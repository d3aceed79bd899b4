"""DeepEP's low-latency interface on Warpbell: `from warpbell import deep_ep`.

docs/python.md lists what differs.
"""

import torch

from .buffer import Buffer, Config
from .events import EventHandle, EventOverlap

__all__ = ["Buffer", "Config", "EventHandle", "EventOverlap", "topk_idx_t"]

topk_idx_t = torch.int64
