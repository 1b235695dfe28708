"""Locks, lists, constraints and hashes: read whole, or with a note of what is not."""

import hashlib
import json
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from uv import find_uv_bin

from matrix import host
from matrix.config.ends import load_bisection
from matrix.config.load import load
from matrix.config.options import Options
from matrix.config.translation import translate
from matrix.envs.releases import ReleaseIndex
from matrix.errors import InputError
from matrix.runner.setup import set_up
from tests.index import wheel

WRONG = "sha256:" + "0" * 64
BROKEN = "raise ValueError('broken')"


@pytest.fixture(autouse=True)
def folder(tmp_path, tmp_path_factory, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(host.VARIABLES, "MATRIX_CACHE", str(tmp_path_factory.mktemp("cache")))
    return tmp_path


def write(name, text):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(textwrap.dedent(text))
    return name


def load_end(name):
    """The job and the ends of a bisection whose good end is this file."""
    return load_bisection(Options(command=["true"]), [name], [write("other.txt", "other==1")])


def read(text, name="a file"):
    """The requirements and the notes."""
    _, ends = load_end(write(name, text))
    return list(ends.good.requirements), "\n".join(ends.notes)


def installed(lines, python="3.12"):
    """What this machine takes of them under that Python."""
    facts = {"python_version": python, "python_full_version": f"{python}.1"}
    wanted = (r for r in map(Requirement, lines) if not r.marker or r.marker.evaluate(facts))
    return sorted(r.url or f"{r.name}{r.specifier}" for r in wanted)


@pytest.fixture
def prepare(index):
    """Check a command with `-r FILE` against the index. Gives its stage and the notices."""

    def prepare(text, **flags):
        flags = {"index_url": index.url, "python": sys.executable, "command": ["true"]} | flags
        job, notices = load(Options(further_files=[write("r.txt", text)], **flags)), []
        set_up(job, Path("none.db").absolute(), notices.append)
        return job.stages["command"], "\n".join(notices)

    return prepare


def uv_lock(index, project, revision):
    uv = [find_uv_bin(), "lock", "--quiet", "--no-cache", "--python", sys.executable]
    subprocess.run([*uv, "--default-index", index.url], cwd=project, check=True)
    lock = Path(project, "uv.lock")
    lock.write_text(re.sub(r"revision = .*", revision, lock.read_text()))
    if not revision.endswith("5"):
        lock.write_text(re.sub(r"default-groups = .*", "", lock.read_text()))
    return str(lock)


@pytest.mark.parametrize("revision", ["", "revision = 3", "revision = 5"])
def test_a_uv_workspace_of_any_revision_is_read_from_its_own_folder(index, folder, revision):
    for name in ("lib", "tester", "linter", "plots"):
        index.history(name, ["", ""])
    write("my app/member/pyproject.toml", 'project = { name = "member", version = "1" }')
    write(
        "my app/pyproject.toml",
        """
        dependency-groups = { test = ["tester"], dev = ["linter"] }
        [project]
        name = "app"
        version = "1"
        requires-python = ">=3.10"
        dependencies = [
            "lib==1.0; python_version < '3.11'", "lib==1.1; python_version >= '3.11'",
            "member; sys_platform == 'linux'",
        ]
        optional-dependencies.plots = ["plots"]
        [tool.uv]
        package = true
        default-groups = ["test"]
        workspace.members = ["member"]
        sources.member.workspace = true
        """,
    )
    _, ends = load_end(uv_lock(index, "my app", revision))
    projects = [(folder / name).as_uri() for name in ("my app", "my app/member")]
    assert installed(ends.good.requirements) == [*projects, "lib==1.1", "tester==1.1"]
    assert "lib==1.0" in installed(ends.good.requirements, "3.10")
    assert "left out linter, plots" in ends.notes[0]


def test_a_lock_that_was_saved_away_from_its_project_finds_it_and_says_so(index, folder):
    write("pyproject.toml", 'project = { name = "app", version = "1" }\ntool.uv.package = true')
    lines, notes = read(Path(uv_lock(index, ".", "revision = 5")).read_text(), "old/uv.lock")
    assert installed(lines) == [folder.as_uri()]
    assert "is not beside it" in notes


def test_a_pylock_keeps_the_rest_of_a_marker_that_names_a_group(folder):
    write("sub/lib/setup.py", "")
    text = """
        lock-version = "1.0"
        created-by = "hand"
        default-groups = ["dev"]
        [[packages]]
        name = "lib"
        directory.path = "lib"
        marker = "'dev' in dependency_groups and python_version >= '3.13'"
        [[packages]]
        name = "docs"
        directory.path = "docs"
        marker = "'docs' in extras"
    """
    lines, notes = read(text, "sub/pylock.toml")
    assert (installed(lines), installed(lines, "3.13")) == ([], [(folder / "sub/lib").as_uri()])
    assert "left out docs" in notes


def locked(name, version, *lines):
    return "\n".join(["[[package]]", f'name = "{name}"', f'version = "{version}"', *lines, ""])


def test_a_poetry_lock_gives_what_poetry_installs(folder):
    write("app/loc/setup.py", "")
    write("app/pyproject.toml", "tool.poetry.group.docs.optional = true")
    main = 'groups = ["main"]'
    git = 'type = "git", url = "git@a.test:b/c.git", resolved_reference = "abc", subdirectory = "p"'
    text = "".join(
        [
            locked("lib", "1.0", main, "markers = \"python_version < '3.11'\""),
            locked("lib", "2.0", main, "markers = \"python_version >= '3.11'\""),
            locked("Both", "1", 'groups = ["main", "dev"]', "markers.main = \"os_name == 'nt'\""),
            locked("plots", "1", main, "optional = true", "markers = \"extra == 'plots'\""),
            locked("sphinx", "1", 'groups = ["docs"]'),
            locked("loc", "1", main, 'source = { type = "directory", url = "loc" }'),
            locked("c", "1", main, f"source = {{ {git} }}"),
            locked("own", "1", main, 'source = { type = "legacy", url = "https://a.test/simple" }'),
            '[metadata]\nlock-version = "2.1"\npython-versions = "^3.9"\ncontent-hash = "0"',
        ]
    )
    job, ends = load_end(write("app/poetry.lock", text))
    assert installed(ends.good.requirements) == [
        "both==1",
        (folder / "app/loc").as_uri(),
        "git+ssh://git@a.test/b/c.git@abc#subdirectory=p",
        "lib==2.0",
        "own==1",
    ]
    assert job.indexes.tied["own"].url == "https://a.test/simple"
    assert "left out plots, sphinx" in ends.notes[0]


def test_an_older_poetry_lock_gets_its_markers_from_its_dependencies():
    on_mac = "dependencies.objc = { version = '*', markers = \"sys_platform == 'darwin'\" }"
    lines, notes = read(
        locked("app", "1", on_mac)
        + locked("objc", "1", 'dependencies.objc-core = "*"')
        + locked("objc-core", "1")
        + locked("numpy", "1.24", 'python-versions = ">=3.8"')
        + locked("numpy", "1.26", 'python-versions = ">=3.9"')
        + locked("plots", "1", "optional = true")
        + '[metadata]\nlock-version = "2.0"\ncontent-hash = "0"'
    )
    assert installed(lines) == ["app==1", "numpy==1.26"]
    assert installed(lines, "3.8") == ["app==1", "numpy==1.24"]
    assert "several versions of numpy" in notes
    assert "left out plots" in notes


def test_a_pdm_lock_gives_every_group_and_its_projects_index(folder):
    write("app/loc/setup.py", "")
    write("app/pyproject.toml", 'tool.pdm.source = [{ name = "own", url = "https://a.test" }]')
    default = 'groups = ["default"]'
    text = "".join(
        [
            '[metadata]\nlock_version = "4.5.0"\n',
            locked("lib", "1.0", default),
            locked("lib", "1.0", default, 'extras = ["x"]'),
            locked("win", "1", default, "marker = \"os_name == 'nt'\""),
            locked("tester", "2", 'groups = ["dev"]'),
            locked("loc", "1", default, 'path = "./loc"'),
            locked("c", "1", default, 'git = "https://a.test/c"', 'ref = "v1"', 'revision = "abc"'),
        ]
    )
    job, ends = load_end(write("app/pdm.lock", text))
    sources = [(folder / "app/loc").as_uri(), "git+https://a.test/c@abc"]
    assert installed(ends.good.requirements) == [*sources, "lib==1.0", "tester==2"]
    assert job.indexes.extra == ("https://a.test",)


def test_a_pipfile_lock_gives_its_packages_python_and_sources(folder):
    write("app/setup.py", "")
    sources = [{"name": "a", "url": "https://a.test"}, {"name": "b", "url": "https://b.test"}]
    lock = {
        "_meta": {"requires": {"python_version": "3.9"}, "sources": sources},
        "default": {
            "lib": {"version": "==1.0", "index": "b"},
            "win": {"version": "*", "sys_platform": "== 'win32'"},
            "e1839a8": {"path": ".", "editable": True},
            "c": {"git": "https://a.test/c", "ref": "abc"},
        },
        "develop": {"lib": {"version": "==2.0"}, "tester": {"version": "==2"}},
        "docs": {"sphinx": {"version": "==1"}},
    }
    job, ends = load_end(write("app/Pipfile.lock", json.dumps(lock)))
    urls = [(folder / "app").as_uri(), "git+https://a.test/c@abc"]
    assert installed(ends.good.requirements) == [*urls, "lib==1.0", "tester==2"]
    assert (job.python, job.indexes.default) == ("3.9", "https://a.test")
    assert job.indexes.tied["lib"].url == "https://b.test"
    assert "left out sphinx" in ends.notes[0]


@pytest.mark.parametrize(
    ("text", "note"),
    [
        ('[{"name": "A_b", "version": "1.0"}, {"name": "c", "version": "2"}]', ""),
        ('WARNING: x\n[{"name": "a-b", "version": "1.0"},\n{"name":"c","version":"2"}]', "WARNING"),
        ("$ pip list\n    Package Version\n    ------- ---\n    a_b 1.0\n    c 2", "$ pip list"),
        ("a_b   1.0\n\tc\t2\n[notice] A new release\n[notice] To update", "[notice] To update"),
        ("Package Version\n--- ---\na-b 1.0\n-umpy 1.2\nc 2", '"-umpy 1.2"'),
        ("Package Version Location\n- - -\na-b 1.0 /lib/site-packages\nc 2 /a/dist-packages", ""),
        ("a-b 1.0 py311_0 conda-forge\nzlib 1.3 h0_0\nc 2 pypi_0 pypi", ""),
        ("@EXPLICIT\nhttps://a.test/a-b-1.0-py_0.conda#00\nhttps://a.test/c-2-py_0.tar.bz2", ""),
        ("dependencies:\n\xa0 - a-b==1.0\n\xa0 - pip: [c==2]", ""),
        ("a-b=1.0=py_0\nc==2\nsome words here and there", "some words"),
        ("--no-binary :all:\na-b==1.0\nc==2", "line 1: --no-binary is not applied"),
        ("a-b==1.0\n--pre\nc==2", "line 2: --pre is not applied"),
        (f"a-b==1.0\n  --hash={WRONG}\nc==2", "line 2: --hash, which follows no requirement"),
    ],
)
def test_a_list_in_any_form_gives_its_pins_and_names_what_it_did_not_take(text, note):
    lines, notes = read(text)
    assert lines == ["a-b==1.0", "c==2"]
    assert note in notes if note else not notes


def test_a_handwritten_environment_yml_loses_nothing_without_a_word(index, folder):
    for name, version in [("numpy", "1.26.4"), ("torch", "2.1.0"), ("pandas", "2.0"), ("git", "1")]:
        index.add(name, version)
    index.history("lib", ["", ""])
    write("env/setup.py", "")
    write("env/more.txt", "lib>=1.1")
    text = """\
        name: mine
        dependencies:
          - python=3.10
          - conda-forge::numpy=1.26  # a series
          - pytorch >=2,<3
          - "pandas"
          - git
          - r-base
          - nowhere
          - lib=1.0
          - pip:
            - -e .
            - -r file:more.txt
            - --pre
        variables:
          A: b
    """
    job, ends = load_end(write("env/environment.yml", text))
    ends = translate(
        ends, ReleaseIndex(load(Options(command=["true"], index_url=index.url)).indexes)
    )
    assert job.python == "3.10"
    assert installed(ends.good.requirements) == [
        (folder / "env").as_uri(),
        *("lib>=1.1", "numpy==1.26.*", "pandas", "torch<3,>=2"),
    ]
    for said in ("dropped nowhere, git, r-base", "line 14: --pre", '"variables"', "lib==1.0.*"):
        assert said in "\n".join(ends.notes)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("dependencies:\n  - a\n - b", "no valid environment.yml"),
        ("dependencies:\n  - a\n  - b[c]", 'line 3: "b[c]" is no conda package'),
        ("dependencies:\n  - numpy: 1.26", 'line 2: only "pip:"'),
        ("dependencies:\n  - pip:\n    - a\n    - b=1", 'line 4: "b=1" is not a requirement'),
        ('[{"name": "a"}]', "no valid pip list: the key 'version' is missing"),
        ("```\n[metadata]\ncontent-hash = '0'\n```", "That line is '```'"),
        (
            "[[package]]\nname = 'a'\nsource.type = 'hg'\n[metadata]\ncontent-hash = '0'",
            'a has a source of the unknown type "hg"',
        ),
        ('{"_meta": {}, "default": [1]}', "no valid Pipfile.lock"),
        (f"a==1 --hash={WRONG} b==2", "line 1: it has two entries"),
    ],
)
def test_a_damaged_file_is_refused_in_words(text, message):
    with pytest.raises(InputError, match=re.escape(message)):
        read(text)


def test_an_axis_takes_the_place_of_a_constraint_or_a_locked_pin_and_says_so(prepare, index):
    index.history("lib", ["", ""])
    index.history("dep", ["", ""])
    write("pins/c.txt", "lib==1.0\n-c more.txt")
    write("pins/more.txt", "dep[x]<1.1")
    stage, said = prepare("-c pins/c.txt", axes=["lib=all"])
    assert (stage.requirements, stage.constraints) == ((), ("dep<1.1",))
    assert 'The axis "lib" takes the place of lib==1.0' in said

    lock = locked("lib", "1.0") + locked("dep", "1.0") + '[metadata]\ncontent-hash = "0"'
    stage, said = prepare(lock, axes=["lib=all"])
    assert stage.requirements == ("dep==1.0",)
    assert "takes the place of lib==1.0" in said

    stage, said = prepare("lib[x]==1.0\ndep<2", axes=["lib=all", "dep=all"])
    assert (stage.requirements, stage.installs) == (("dep<2",), {"lib": ("x",), "dep": ()})
    assert "takes the place of lib[x]==1.0" in said


def with_hash(form, name, value, url):
    files = f'files = [{{ file = "{name}", hash = "{value}" }}]'
    pipfile = {"_meta": {}, "default": {"lib": {"version": "==1.0", "hashes": [value]}}}
    return {
        "pip": f"lib==1.0 --hash={value}",
        "url": f"{url}#{value.replace(':', '=')}",
        "path": f"./{name} --hash={value}",
        "poetry": locked("lib", "1.0", files) + '[metadata]\ncontent-hash = "0"',
        "pdm": locked("lib", "1.0", files) + '[metadata]\ncontent_hash = "0"',
        "pipenv": json.dumps(pipfile),
        "pylock": 'lock-version = "1.0"\ncreated-by = "a"\n[[packages]]\nname = "lib"\n'
        f'version = "1.0"\nwheels = [{{ url = "{url}", hashes.sha256 = "{value[7:]}" }}]',
        "uv": 'version = 1\nrevision = 5\nrequires-python = ">=3.11"\n'
        + locked("app", "1", 'source.virtual = "."', 'dependencies = [{ name = "lib" }]')
        + locked("lib", "1.0", 'source.registry = "https://pypi.org/simple"')
        + f'wheels = [{{ url = "{url}", hash = "{value}" }}]',
    }[form]


def published(index, name, at=0):
    """The name, hash and URL of a file."""
    file = index.pages[name][at]
    url = index.url.removesuffix("/simple") + file["url"]
    return file["filename"], f"sha256:{file['hashes']['sha256']}", url


@pytest.mark.parametrize("form", ["pip", "url", "path", "poetry", "pdm", "pipenv", "pylock", "uv"])
def test_a_file_that_lacks_the_listed_hash_is_refused(prepare, index, form):
    index.add("lib", "1.0")
    name, value, url = published(index, "lib")
    Path(name).write_bytes(index.contents[name])
    stage, said = prepare(with_hash(form, name, value, url))
    assert (Requirement(stage.requirements[0]).name, said) == ("lib", "")
    with pytest.raises(InputError, match=f"the hash of {name} is {value}, which is not listed"):
        prepare(with_hash(form, name, WRONG, url))


def test_a_file_for_which_the_index_gives_no_hash_is_hashed(prepare, index):
    index.add("lib", "1.0")
    index.pages["lib"][0]["hashes"] = {}
    name, content = wheel("own", "1.0")
    Path(name).write_bytes(content)
    for package, data in [("lib", *index.contents.values()), ("own", content)]:
        right = f"{package}==1.0 --hash=sha512:{hashlib.sha512(data).hexdigest()}"
        assert prepare(right, find_links=["."])[0].requirements == (f"{package}==1.0",)
        with pytest.raises(InputError, match="not the file that was locked"):
            prepare(f"{package}==1.0 --hash={WRONG}", find_links=["."])


def test_hashes_from_another_system_are_told_from_a_replaced_file(prepare, index):
    index.add("lib", "1.0", tag="py3-none-win_amd64")
    index.add("lib", "1.0")
    name, value, url = published(index, "lib")
    for form in ("pip", "poetry"):
        assert "another system or Python: lib==1.0" in prepare(with_hash(form, name, value, url))[1]
    with pytest.raises(InputError, match="not the file that was locked"):
        prepare(f"lib==1.0 --hash={value} --hash={WRONG}")


def test_a_wheel_or_an_sdist_is_an_end_by_itself(folder):
    url = "https://a.test/my-lib-2.0.tar.gz#sha256=00"
    _, ends = load_bisection(
        Options(command=["true"]), [write("My_Lib-1-py3-none-any.whl", "")], [url]
    )
    assert ends.good.requirements == (f"my-lib @ {folder.as_uri()}/My_Lib-1-py3-none-any.whl",)
    assert ends.bad.requirements == (f"my-lib @ {url}",)


def test_the_default_python_is_one_that_the_lock_and_the_constraints_allow(prepare, index):
    index.add("lib", "1.0", tag="cp39-none-any")
    index.add("lib", "2.0")
    write("c.txt", "lib<2")
    lock = locked("lib", "2.0") + '[metadata]\npython-versions = "~3.10"\ncontent-hash = "0"'
    assert "Python 3.9 is this job's default" in prepare("lib\n-c c.txt", python=None)[1]
    assert "Python 3.10 is this job's default" in prepare(lock, python=None)[1]
    assert "is for Python ==3.10.*, and is used with" in prepare(lock)[1]


def test_two_environment_ymls_that_differ_in_a_range_give_the_release(matrix, index):
    index.add("old", "1.0.0")
    index.history("lib", ["", "", "", BROKEN, BROKEN, BROKEN])
    for name, wanted in [("good.yml", "lib<1.2"), ("bad.yml", "lib>=1.2")]:
        write(name, f"dependencies:\n  - old=1.0.0\n  - pip:\n    - {wanted}")
    ends = ("--good", "good.yml", "--bad", "bad.yml", "--channel", "nodefaults")
    result = matrix("bisect", *ends, "--", "python", "-c", "import old, lib")
    assert result.boundaries == [("break", "lib", "1.2", "1.3")]


def test_constraints_hold_through_a_search_and_bare_urls_are_installed(matrix, index):
    index.history("lib", ["", "", BROKEN, BROKEN])
    index.history("held", ["", "raise ValueError('not held')"])
    index.add("top", "1.0", "import held, lib", ["held", "lib"])
    index.add_sdist("built", "1.0")
    urls = "\n".join(published(index, name)[2] for name in ("top", "built"))
    for end, version in [("good", "1.0"), ("bad", "1.3")]:
        write(f"{end}-pins.txt", f"lib=={version}\nheld<1.1\nunused==1")
        write(f"{end}.txt", f"-c {end}-pins.txt\n{urls}")
    command = ("--", "python", "-c", "import top, built")
    result = matrix("bisect", "--good", "good.txt", "--bad", "bad.txt", *command)
    assert result.boundaries == [("break", "lib", "1.1", "1.2")]
    assert "not held" not in result.stdout
