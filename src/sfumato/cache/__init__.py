"""The paged key/value cache: `manager` and `prefixes` keep the books, and `storage` holds the tensors."""

from sfumato.cache import prefixes
from sfumato.cache.manager import BlockTable, CacheManager, pool_sizes
from sfumato.cache.pool import PAGE
from sfumato.cache.storage import AttentionMetadata, KVStorage, cache_bytes
from sfumato.cache.view import CommitView, PagedKVView, RaggedView

__all__ = [
    "PAGE",
    "AttentionMetadata",
    "BlockTable",
    "CacheManager",
    "CommitView",
    "KVStorage",
    "PagedKVView",
    "RaggedView",
    "cache_bytes",
    "pool_sizes",
    "prefixes",
]
