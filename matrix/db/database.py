"""Opens and migrates the database. sqlite-utils imports pandas, which would slow every run."""

import os
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from matrix.errors import InfrastructureError, InputError
from matrix.sandbox.filesystems import network_type

FORMAT = 4
"""Kept in `user_version`. The file `vN.sql` leads from the format before N to N."""
APPLICATION_ID = int.from_bytes(b"mtrx")
BUSY_SECONDS = 120


class Database(sqlite3.Connection):
    """A connection to the results database, which gives rows as dicts."""

    def query(self, sql: str, values: Sequence[object] = ()) -> Iterator[dict[str, Any]]:
        """Execute a statement, and give its rows as dicts."""
        cursor = self.execute(sql, values)
        names = [column[0] for column in cursor.description]
        return (dict(zip(names, row, strict=True)) for row in cursor)

    def row(self, table: str, **key: object) -> dict[str, Any]:
        """The one row that has this key."""
        ((column, value),) = key.items()
        (found,) = self.query(f"SELECT * FROM {table} WHERE {column} = ?", [value])
        return found

    def columns(self, view: str) -> list[str]:
        """The names of a view's or table's columns."""
        return [name for (name,) in self.execute("SELECT name FROM pragma_table_info(?)", [view])]


@contextmanager
def open_database(path: Path, *, create: bool = False) -> Iterator[Database]:
    """Open the database for reading and writing. A file that may not be written is only read."""
    if not (create or _is_writable(path)):
        with read_database(path) as db:
            yield db
        return
    with _connected(path, "mode=rwc") as db:
        if _format(db, path) < FORMAT:
            _migrate(db, path)
        _choose_journal(db, path)
        yield db


@contextmanager
def read_database(path: Path) -> Iterator[Database]:
    """The database as it is at this moment, whatever a run goes on to write.

    Nothing in the file changes: one of an earlier format is migrated in a temporary copy.
    """
    if not path.is_file():
        raise InputError(f"there is no database at {path}. Run a job first, or give --db.")
    with ExitStack() as stack:
        db = stack.enter_context(_connected(path, _reading_mode(path)))
        # Without WAL, a snapshot of the file itself would keep every writer waiting.
        if _format(db, path) < FORMAT or network_type(path):
            copy = stack.enter_context(closing(Database("", isolation_level=None)))
            db.backup(copy)
            db = copy
            _migrate(db, path)
        db.execute("PRAGMA query_only = ON")
        db.execute("BEGIN")
        yield db


@contextmanager
def transaction(db: Database) -> Iterator[None]:
    """A transaction that locks at once: a deferred one can fail when another run writes."""
    db.execute("BEGIN IMMEDIATE")
    with db:
        yield


@contextmanager
def _connected(path: Path, mode: str) -> Iterator[Database]:
    address = f"{path.absolute().as_uri()}?{mode}"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        connection = Database(address, timeout=BUSY_SECONDS, isolation_level=None, uri=True)
    except (OSError, sqlite3.Error) as error:
        raise InputError(f"the database {path} cannot be opened: {error}. Give --db.") from error
    with closing(connection):
        try:
            # Keys are random, so many attempts touch pages all over the indexes.
            connection.execute("PRAGMA cache_size = -32000")
            yield connection
        except sqlite3.OperationalError as error:
            raise InfrastructureError(f"the database {path} failed: {error}.") from error
        except sqlite3.DatabaseError as error:
            raise InputError(f"{path} is no sound results database: {error}.") from error


def _is_writable(path: Path) -> bool:
    return path.is_file() and all(os.access(p, os.W_OK) for p in (path, path.resolve().parent))


def _reading_mode(path: Path) -> str:
    """Not always `mode=ro`, which leaves -wal and -shm files behind, or fails if it cannot."""
    if _is_writable(path):
        return "mode=rw"
    return "mode=ro" if Path(f"{path.resolve()}-wal").exists() else "immutable=1"


def _format(db: Database, path: Path) -> int:
    version, owner, tables = db.execute(
        "SELECT *, (SELECT count(*) FROM sqlite_master) "
        "FROM pragma_user_version, pragma_application_id"
    ).fetchone()
    if tables and owner != APPLICATION_ID:
        raise InputError(f"{path} is a database of some other program. Give another --db.")
    if version > FORMAT:
        raise InputError(f"{path} has format {version}, from a newer matrix. Upgrade matrix.")
    return int(version)


def _migrate(db: Database, path: Path) -> None:
    # The format is read again under the lock, since two runs may start at once.
    with transaction(db):
        for version in range(_format(db, path) + 1, FORMAT + 1):
            for statement in Path(__file__).with_name(f"v{version}.sql").read_text().split(";\n"):
                db.execute(statement)
        db.execute(f"PRAGMA user_version = {FORMAT}")
        db.execute(f"PRAGMA application_id = {APPLICATION_ID}")


def _choose_journal(db: Database, path: Path) -> None:
    """WAL needs shared memory, which machines that share a network filesystem do not have."""
    # The mode cannot change while another run has the file open, and that run has chosen it.
    with suppress(sqlite3.OperationalError):
        db.execute(f"PRAGMA journal_mode = {'DELETE' if network_type(path) else 'WAL'}")
    if db.execute("PRAGMA journal_mode").fetchone() == ("wal",):
        db.execute("PRAGMA synchronous = NORMAL")
        db.execute("PRAGMA wal_autocheckpoint = 10000")
