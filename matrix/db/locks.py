"""What the database knows of locks beyond their packages: what they rest on, and their names."""

import json
from dataclasses import dataclass
from datetime import datetime

from matrix.db.database import Database, transaction
from matrix.envs.lock import Lock


@dataclass(frozen=True)
class PageStates:
    """The state of each package that a resolver read, counting the files uploaded `until` then."""

    until: datetime
    states: dict[str, str | None]


@dataclass(frozen=True)
class LockRows:
    """Reads and writes the tables `resolution_pages` and `lock_contents`."""

    db: Database

    def pages(self, recipe: str) -> PageStates | None:
        """What the stored answer to this recipe rests on."""
        query = "SELECT until, states FROM resolution_pages WHERE recipe = ?"
        for until, states in self.db.execute(query, [recipe]).fetchall():
            return PageStates(datetime.fromisoformat(until), json.loads(states))
        return None

    def forget_pages(self, recipe: str) -> None:
        """Make the stored answer void, so that a kill cannot leave a new one with old pages."""
        with transaction(self.db):
            self.db.execute("DELETE FROM resolution_pages WHERE recipe = ?", [recipe])

    def save_pages(self, recipe: str, pages: PageStates) -> None:
        """Record what the answer that was just stored rests on."""
        row = [recipe, pages.until.isoformat(), json.dumps(pages.states)]
        with transaction(self.db):
            self.db.execute("INSERT OR REPLACE INTO resolution_pages VALUES (?, ?, ?)", row)

    def known_as(self, lock: Lock, uploaded: datetime | None) -> str:
        """The digest that these files had before locks had hashes, or "" if they had none.

        The first files to be resolved under an old digest take it over, unless one of them was
        `uploaded` after its first attempt. Whatever is uploaded later then differs from them.
        """
        old, content = lock.address_digest, lock.content_digest
        is_stored = "SELECT 1 FROM locks WHERE digest = ?"
        if self._one(is_stored, old) and not self._one(is_stored, content):
            first = self._one("SELECT min(started_at) FROM attempts WHERE lock = ?", old)
            if first and not (uploaded and uploaded > datetime.fromisoformat(first)):
                with transaction(self.db):
                    claim = "INSERT OR IGNORE INTO lock_contents VALUES (?, ?)"
                    self.db.execute(claim, [old, content])
        return self._one("SELECT digest FROM lock_contents WHERE content = ?", content)

    def _one(self, query: str, value: str) -> str:
        rows = self.db.execute(query, [value]).fetchall()
        return str(rows[0][0] or "") if rows else ""
