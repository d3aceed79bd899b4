"""DeepEP's interfaces on Warpbell: `from warpbell import deep_ep`.

docs/deep-ep.md lists what differs.
"""

import torch

from ..moe.streams import EventHandle
from .buffer import Buffer
from .elastic import ElasticBuffer, EPHandle
from .events import EventOverlap
from .normal import Config

__all__ = [
    "Buffer",
    "Config",
    "EPHandle",
    "ElasticBuffer",
    "EventHandle",
    "EventOverlap",
    "topk_idx_t",
]

topk_idx_t = torch.int64
