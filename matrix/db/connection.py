"""SQLite's own connection, with rows as dicts. sqlite-utils would import pandas for every run."""

import sqlite3
from collections.abc import Iterator, Sequence
from typing import Any


class Database(sqlite3.Connection):
    def query(self, sql: str, values: Sequence[object] = ()) -> Iterator[dict[str, Any]]:
        cursor = self.execute(sql, values)
        names = [column[0] for column in cursor.description]
        return (dict(zip(names, row, strict=True)) for row in cursor)

    def row(self, table: str, **key: object) -> dict[str, Any]:
        """The one row that has this key."""
        ((column, value),) = key.items()
        (found,) = self.query(f"SELECT * FROM {table} WHERE {column} = ?", [value])
        return found

    def columns(self, view: str) -> list[str]:
        return [name for (name,) in self.execute("SELECT name FROM pragma_table_info(?)", [view])]
