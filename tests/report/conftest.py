import pytest

from matrix import host


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    """A report is noted in the cache."""
    monkeypatch.setitem(host.VARIABLES, "MATRIX_CACHE", str(tmp_path / "cache"))
