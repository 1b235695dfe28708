"""A user's own SQL, which may read anything and change nothing."""

import re
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from matrix.db.database import Database
from matrix.db.order import version_key
from matrix.errors import InputError

READS = {sqlite3.SQLITE_SELECT, sqlite3.SQLITE_READ, sqlite3.SQLITE_FUNCTION}
READS |= {sqlite3.SQLITE_RECURSIVE}
LOOKUPS = {
    *("table_info", "table_xinfo", "table_list", "index_list", "index_info", "foreign_key_list"),
    *("integrity_check", "quick_check"),
}
"""Pragmas whose argument says what to look at."""
SETTINGS = {"user_version", "application_id", "journal_mode", "page_count", "page_size"}
"""Pragmas that read when they have no argument."""
REFUSED = re.compile(r"cannot modify|may not be modified|cannot VACUUM")
"""Writes that SQLite turns down before it asks the authorizer."""


def run_query(db: Database, sql: str) -> tuple[list[str], list[tuple[Any, ...]]]:
    """Run a statement that only reads, and return the names of its columns, and its rows."""
    db.create_collation("version", _compare_versions)
    try:
        with _guarded(db):
            cursor = db.execute(sql)
            rows = cursor.fetchall()
    except UnicodeError:
        raise InputError("the query is not UTF-8 text.") from None
    except sqlite3.Error as error:
        raise _explained(error) from None
    if cursor.description is None:
        raise InputError(f'"{sql}" asks for nothing. Give a SELECT.')
    return [column[0] for column in cursor.description], rows


@contextmanager
def _guarded(connection: sqlite3.Connection) -> Iterator[None]:
    # A read-only connection is not enough: ATTACH and VACUUM INTO write other files.
    connection.set_authorizer(_authorise)
    # Python sees Ctrl-C only while it runs code of its own.
    connection.set_progress_handler(lambda: None, 100_000)
    try:
        yield
    finally:
        connection.set_authorizer(None)
        connection.set_progress_handler(None, 0)


def _authorise(action: int, name: str | None, argument: str | None, *_: object) -> int:
    if action == sqlite3.SQLITE_PRAGMA:
        pragma = str(name).lower()
        allowed = pragma in LOOKUPS or (pragma in SETTINGS and argument is None)
    else:
        # SQLite asks for this on behalf of json_each, and refuses it to a statement by itself.
        allowed = action in READS or (action, name) == (sqlite3.SQLITE_UPDATE, "sqlite_master")
    return sqlite3.SQLITE_OK if allowed else sqlite3.SQLITE_DENY


def _explained(error: sqlite3.Error) -> BaseException:
    code, reason = getattr(error, "sqlite_errorcode", None), str(error).rstrip(".")
    if code == sqlite3.SQLITE_INTERRUPT:
        return KeyboardInterrupt()
    if code in (sqlite3.SQLITE_AUTH, sqlite3.SQLITE_READONLY) or REFUSED.search(reason):
        return InputError("the query would change something, and `matrix query` only reads.")
    return InputError(
        f"the query failed: {reason}. The views are results, findings, metrics and packages; "
        "`PRAGMA table_info(results)` lists a view's columns."
    )


def _compare_versions(one: str, other: str) -> int:
    first, second = version_key(one), version_key(other)
    return (first > second) - (first < second)
