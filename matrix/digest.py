"""The hash from which keys and the names of cache entries are made."""

import hashlib
import json

_encode = json.JSONEncoder(sort_keys=True, separators=(",", ":")).encode


def digest(*parts: object) -> str:
    """A hash of these JSON values, as 32 hex digits, whatever the order of their keys."""
    return hashlib.sha256(_encode(parts).encode()).hexdigest()[:32]
