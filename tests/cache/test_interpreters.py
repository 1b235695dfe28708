import pytest

from matrix.cache.directory import Cache
from matrix.envs.interpreters import interpreter, interpreter_of
from matrix.envs.lock import Lock


@pytest.mark.slow
def test_a_node_with_another_build_of_the_version_installs_the_one_in_the_lock():
    cache = Cache.default()
    drivers = interpreter(cache, "3.7.10").identity
    assert interpreter(cache, "3.7").identity != drivers
    lock = Lock(
        python="3.7", interpreter=drivers, packages={}, origins=[], from_source=[], as_of=""
    )
    assert interpreter_of(cache, lock).identity == drivers
