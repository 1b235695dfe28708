"""Opens a results database, and brings it to the current format."""

import os
import sqlite3
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from matrix.db.connection import Database
from matrix.errors import InfrastructureError, InputError

FORMAT = 4
"""Kept in `user_version`. The file `vN.sql` leads from the format before N to N."""
APPLICATION_ID = int.from_bytes(b"mtrx")
BUSY_SECONDS = 120


@contextmanager
def open_database(path: Path, *, create: bool = False) -> Iterator[Database]:
    """For reading and writing. A file that may not be written can still be read."""
    if not (create or _is_writable(path)):
        with read_database(path) as db:
            yield db
        return
    with _connected(path, "mode=rwc") as db:
        if _format(db, path) < FORMAT:
            _migrate(db, path)
        db.execute("PRAGMA synchronous = NORMAL")
        db.execute("PRAGMA wal_autocheckpoint = 10000")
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
        if _format(db, path) < FORMAT:
            copy = stack.enter_context(closing(Database("", isolation_level=None)))
            db.backup(copy)
            db = copy
            _migrate(db, path)
        db.execute("PRAGMA query_only = ON")
        db.execute("BEGIN")
        yield db


@contextmanager
def transaction(db: Database) -> Iterator[None]:
    """Takes the write lock at once: a deferred transaction can fail when another run writes."""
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
    db.execute("PRAGMA journal_mode = WAL")
