"""Embedding tables on rowstow's runtime, as a PyTorch module."""

from rowstow.torch._counters import Counters, TableCounters
from rowstow.torch._module import Embeddings
from rowstow.torch._served import Export

__all__ = ["Counters", "Embeddings", "Export", "TableCounters"]
