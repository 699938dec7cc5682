"""The paged key/value cache."""

from sfumato.cache.paged import PAGE, Cache, Placement, Sequence, cache_bytes
from sfumato.cache.past import PagedPast

__all__ = ["PAGE", "Cache", "PagedPast", "Placement", "Sequence", "cache_bytes"]
