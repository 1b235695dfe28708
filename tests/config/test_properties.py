"""Whatever a job or a list holds, it is read or refused in words."""

import json
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from matrix.config import schema, steps
from matrix.config.formats.read import read_package_list
from matrix.config.load import load
from matrix.config.options import Options
from matrix.config.requirements import RequirementsReader
from matrix.errors import InputError

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=150)
TABLES = (schema.JobTable, schema.AxisTable, schema.StageTable, schema.Resources, schema.IndexTable)
KEYS = [field.alias or name for table in TABLES for name, field in table.model_fields.items()]
WORDS = [
    *("", "lib", "python", "date", "a", "{lib}", "1.0", ">=1,<2", "latest:2", "all", "a..b", "2GB"),
    *(
        ".",
        "~nobody/x",
        "./\0",
        "x" * 300,
        "-r",
        "-r .",
        "-e",
        "a[",
        "'",
        "(",
        "http://[",
        "#",
        "\\",
    ),
    *("git+x", "a @ file:x", "http://a.test", "===", "==1.*", "a; b", *steps.names()),
]
texts = st.sampled_from(WORDS) | st.text(st.characters(codec="utf-8"), max_size=8)
keys = st.sampled_from([*KEYS, "lib", "date"])
values = st.recursive(
    texts | st.booleans() | st.integers() | st.floats(),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(keys, inner, max_size=2),
    max_leaves=3,
)


def toml(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{toml(key)} = {toml(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(toml, value))}]"
    return str(value) if isinstance(value, float) else json.dumps(value, ensure_ascii=False)


def lines_of(job):
    return [f"{toml(key)} = {toml(value)}" for key, value in job.items()]


def sound_job():
    return {
        "indexes": [{"url": "http://a.test", "packages": ["lib"]}],
        "axes": {
            "lib": {"package": "lib", "versions": ["1.0"]},
            "tools": {"folders": {"1": "."}},
            "mine": {"git": "repository", "revisions": "a..b"},
        },
        "exclude": [{"lib": "1.0"}],
        "expect": [{"lib": ">1", "signature": "x"}],
        "stages": [
            {"name": "a", "run": "true", "resources": {"cpu": 1}, "env": {"A": "b"}},
            {"name": "b", "uses": "tf2onnx", "packages": ["lib"], "needs": ["a"], "with": {}},
        ],
    }


def places(value):
    """Every container in the job, with each of its keys."""
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        yield value, key
        if isinstance(item, dict | list):
            yield from places(item)


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return tmp_path_factory.mktemp("properties") / "job.toml"


@settings(seeded, max_examples=200)
@given(st.data(), values, st.none() | keys)
def test_a_job_with_any_value_in_any_place_loads_or_is_refused(file, data, value, new_key):
    job = sound_job()
    container, key = data.draw(st.sampled_from(list(places(job))))
    container[new_key if new_key and isinstance(container, dict) else key] = value
    file.write_text("\n".join(lines_of(job)))
    with suppress(InputError):
        assert load(Options(job=str(file))).stages


@settings(seeded, max_examples=30)
@given(
    st.permutations(lines_of(sound_job())),
    st.sampled_from(["\n", "\r\n", "\n\n", "  # café\r\n"]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_order_comments_line_ends_and_encoding_do_not_change_a_job(file, lines, end, encoding):
    file.write_text("\n".join(lines_of(sound_job())))
    clean = load(Options(job=str(file)))
    file.write_bytes(end.join(lines).encode(encoding))
    assert load(Options(job=str(file))) == clean


@seeded
@given(
    st.binary(max_size=20) | st.lists(texts | st.sampled_from(" \n")).map("".join).map(str.encode)
)
def test_any_bytes_are_a_list_of_packages_or_are_refused(file, content):
    file.write_bytes(content)
    with suppress(InputError):
        once = read_package_list(str(file), RequirementsReader()).requirements
        file.write_text("\n".join(once))
        assert read_package_list(str(file), RequirementsReader()).requirements == once
