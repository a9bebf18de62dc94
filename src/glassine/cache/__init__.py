"""The disk cache of compiled models: plan, object code and packed weights, mapped so that processes share one copy."""

from glassine.cache.entries import Entry, entries
from glassine.cache.files import clear, folder, size_limit

__all__ = ["Entry", "clear", "entries", "folder", "size_limit"]
