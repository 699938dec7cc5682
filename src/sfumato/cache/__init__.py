"""The paged key/value cache."""

from sfumato.cache import prefixes
from sfumato.cache.paged import Cache, Placement, Sequence, cache_bytes
from sfumato.cache.past import PagedPast
from sfumato.cache.pool import PAGE

__all__ = ["PAGE", "Cache", "PagedPast", "Placement", "Sequence", "cache_bytes", "prefixes"]
