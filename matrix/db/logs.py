"""Logs cut to a size that a report can hold. One may have 32 MB."""

from matrix.db.connection import Database


def of_attempt(db: Database, uid: str, most: int) -> str:
    """At most about this many characters: some of the start, and more of the end."""
    query = "SELECT text FROM logs WHERE attempt = ?"
    text = "".join(text for (text,) in db.execute(query, [uid]))
    if len(text) <= most:
        return text
    head = most // 8
    gap = f"[{len(text) - most:,} characters are left out here; `matrix show --cell` has them]"
    return f"{text[:head]}\n{gap}\n{text[head - most :]}"


def of_cell(db: Database, cell: int, most: int) -> str:
    """The log of the attempt that decided the cell's status."""
    (uid,) = db.execute("SELECT attempt FROM cells WHERE id = ?", [cell]).fetchone()
    return of_attempt(db, uid, most)
