"""Names that are derived from contents."""

import hashlib
import json

_encode = json.JSONEncoder(sort_keys=True, separators=(",", ":")).encode


def digest(*parts: object) -> str:
    """A name for these JSON values that no other values share."""
    return hashlib.sha256(_encode(parts).encode()).hexdigest()[:32]
