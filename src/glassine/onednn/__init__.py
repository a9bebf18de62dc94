"""The binding to oneDNN, and the cache of its primitives. It knows no graph. Importing it does not load the library."""

from glassine.onednn.cache import PrimitiveCache, current_cache, using
from glassine.onednn.library import Status, status

__all__ = ["PrimitiveCache", "Status", "current_cache", "status", "using"]
