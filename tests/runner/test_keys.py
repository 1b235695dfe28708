"""Two attempts share a key exactly when nothing that can change their result differs."""

from dataclasses import fields

from hypothesis import given, settings
from hypothesis import strategies as st

from matrix.cache.files import File
from matrix.envs.lock import Lock
from matrix.executor.devices import ResourceDemand
from matrix.executor.task import Task, TaskSpec

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=120)
# A small alphabet with separators in it, so that a key which merely joined texts would collide.
texts = st.text('a ,"', max_size=2)
numbers = st.integers(1, 3)
tables = st.dictionaries(texts, texts, max_size=2)
files = st.lists(st.builds(File, texts, texts), max_size=2).map(tuple)
COVERED = {
    "command": st.lists(texts, max_size=3).map(tuple),
    "files": files,
    "tools": st.lists(files, max_size=2).map(tuple),
    "variables": tables,
    "network": st.booleans(),
    "timeout": numbers,
    "memory": numbers,
    "disk": numbers,
    "resources": st.dictionaries(texts, numbers, max_size=2),
    "hardware": texts,
    "interpreter": texts,
    "packages": tables,
    "origins": st.lists(texts, max_size=2),
    "system": st.tuples(texts, texts),
    "is_step": st.booleans(),
    "fail_if_log": st.none() | texts,
}
parts = st.fixed_dictionaries(COVERED)


def task(given, inputs=None, name="a"):
    """`name` goes wherever the key must not look."""

    def of(kind):
        return {field.name: given[field.name] for field in fields(kind) if field.name in given}

    lock = Lock(python=name, as_of=name, from_source=[], **of(Lock))
    spec = TaskSpec(lock=lock, image=name, **of(TaskSpec))
    return Task(
        stage=name, label=name, spec=spec, demand=ResourceDemand(), inputs=inputs or {}, **of(Task)
    )


def test_every_part_of_a_spec_is_put_to_the_test():
    assert {field.name for field in fields(TaskSpec)} - set(COVERED) == {"lock", "image"}


@seeded
@given(parts, st.data())
def test_a_change_in_any_part_changes_the_key_and_every_key_downstream(first, data):
    part = data.draw(st.sampled_from(list(COVERED)))
    second = first | {part: data.draw(COVERED[part].filter(lambda value: value != first[part]))}
    assert task(first).key != task(second).key
    assert task(first, {"in": task(first)}).key != task(first, {"in": task(second)}).key


@settings(seeded, max_examples=50)
@given(parts)
def test_names_dates_and_the_order_of_tables_do_not_change_the_key(given):
    turned = {k: dict(reversed(v.items())) for k, v in given.items() if isinstance(v, dict)}
    assert task(given | turned, name="b").key == task(given).key
