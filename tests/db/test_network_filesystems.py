"""No NFS server can be had here, so a table of mounts that names one stands in."""

import psutil

from matrix.db.database import open_database, read_database
from matrix.sandbox.filesystems import may_have_quota


def mounted(monkeypatch, folder, kind, options="rw"):
    (folder / "proc/self").mkdir(parents=True, exist_ok=True)
    (folder / "proc/filesystems").touch()
    table = f"/dev/a / ext4 rw 0 0\nserver:/home {folder} {kind} {options} 0 0\n"
    (folder / "proc/self/mounts").write_text(table)
    monkeypatch.setattr(psutil, "PROCFS_PATH", str(folder / "proc"))


def test_a_database_has_wal_only_on_a_local_disk(tmp_path, monkeypatch):
    for kind, mode in (("nfs4", "delete"), ("ext4", "wal"), ("cifs", "delete")):
        mounted(monkeypatch, tmp_path, kind)
        with open_database(tmp_path / "matrix.db", create=True) as db:
            assert db.execute("PRAGMA journal_mode").fetchone() == (mode,)


def test_a_reader_on_nfs_keeps_its_snapshot_and_holds_up_no_writer(tmp_path, monkeypatch):
    mounted(monkeypatch, tmp_path, "nfs")
    path, count = tmp_path / "matrix.db", "SELECT count(*) FROM locks"
    with open_database(path, create=True) as writer, read_database(path) as reader:
        assert reader.execute(count).fetchone() == (0,)
        writer.execute("PRAGMA busy_timeout = 0")
        writer.execute("INSERT INTO locks (digest, python, packages) VALUES ('a', '3.12', '{}')")
        assert [db.execute(count).fetchone() for db in (reader, writer)] == [(0,), (1,)]


def test_a_quota_is_possible_where_the_mount_says_so_or_cannot_say(tmp_path, monkeypatch):
    for kind, options, expected in (
        ("xfs", "rw,noquota", False),
        ("ext4", "rw,usrquota", True),
        ("nfs4", "rw", True),
    ):
        mounted(monkeypatch, tmp_path, kind, options)
        assert may_have_quota(tmp_path / "cache") == expected
