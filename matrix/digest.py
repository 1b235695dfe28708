"""Names that are derived from contents."""

import hashlib
import json


def digest(*parts: object) -> str:
    """A name for these JSON values that no other values share."""
    text = json.dumps(parts, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(text.encode()).hexdigest()[:32]
