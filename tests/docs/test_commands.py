"""The manual's shell lines and job files."""

import re
from dataclasses import fields

import pytest
from typer.main import get_command

from matrix import host
from matrix.cli.app import app
from matrix.config.ends import load_bisection
from matrix.config.load import load
from matrix.config.options import Options
from matrix.nightly.jobs import load_nightly
from tests.db.planted import printed, sql
from tests.docs import examples
from tests.docs.following import RUN_JOBS, follow_block, is_excerpt
from tests.docs.manual import BLOCKS, LABELS, NOT_RUN, PAGES, ROOT, blocks, inline, lines
from tests.nightly.conftest import Hook

COMMAND_LINE = get_command(app)
RELEASES = {
    "1.15.0": "2023-05-24",
    "1.15.1": "2023-06-16",
    "1.16.0": "2023-09-19",
    "1.16.1": "2023-10-11",
    "1.16.2": "2023-11-09",
    "1.16.3": "2023-11-20",
}
STAND_IN = """
import sys

sys.modules["onnxruntime.datasets"] = sys.modules[__name__]
get_example = str

def InferenceSession(model):
    if VERSION == "1.16.0":
        raise ValueError(
            "This ORT build has ['AzureExecutionProvider', 'CPUExecutionProvider'] enabled. "
            "Since ORT 1.9, you are required to explicitly set the providers parameter"
        )
"""


def command_of(words):
    """The command that the words after `matrix` name, and its arguments."""
    command, words = COMMAND_LINE, list(words)
    while words and hasattr(command, "commands") and not words[0].startswith("-"):
        name = words.pop(0)
        assert name in command.commands or name.isupper(), f"there is no command {name}"
        command = command.commands.get(name, command)
    return command, words[: words.index("--")] if "--" in words else words


def jobs_of(line):
    """Parse a line as the command would, and load the jobs that it gives."""
    command, arguments = command_of(line.words[1:])
    given = command.make_context(command.name, arguments).params
    if command.name not in RUN_JOBS:
        return []
    flags = {f.name: given[f.name] for f in fields(Options) if given.get(f.name, ()) != ()}
    after = line.words[line.words.index("--") + 1 :] if "--" in line.words else ()
    each = [Options(job=job, command=after, **flags) for job in given["target"] or [None]]
    if command.name == "bisect":
        return [load_bisection(one, given["good"] or [], given["bad"] or [])[0] for one in each]
    return list(map(load if command.name in ("run", "compare") else load_nightly, each))


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """Enough to load a job: the models are empty."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(host.VARIABLES, "INDEX_TOKEN", "token")
    examples.write_files(tmp_path)
    for name in examples.MODELS:
        (tmp_path / name).touch()
    (tmp_path / "kit").mkdir()
    (tmp_path / "kit/bundle.json").write_text('{"format": 1}')
    app(["init"], standalone_mode=False)
    return tmp_path


def test_no_block_or_line_escapes_the_tests():
    assert [str(block) for block in BLOCKS if block.label not in LABELS] == []
    assert all(line.is_run for line in lines("sh walk", "sh story", "sh trouble", "sh demo"))
    followed = blocks("sh", "sh walk", "sh story", "sh trouble")
    checked = [block.output for block in followed if all(line.is_run for line in block.lines)]
    assert [str(block) for block in blocks("text") if block not in checked] == []
    for pattern in NOT_RUN:
        assert any(re.search(pattern, line.text) for line in lines()), f"{pattern} is unused"


def test_every_matrix_line_parses_and_its_job_loads(folder, subtests):
    for line in lines():
        if line.words[0] == "matrix":
            with subtests.test(line.text):
                assert all(job.targets for job in jobs_of(line))


def test_every_make_target_exists():
    spans = [span.content.split() for page in PAGES for span in inline(page, "code_inline")]
    named = {words[1] for words in (*spans, *(x.words for x in lines())) if words[0] == "make"}
    assert named <= set(re.findall(r"(?m)^([\w-]+):", (ROOT / "Makefile").read_text()))


@pytest.mark.parametrize("page", PAGES)
def test_a_command_within_a_sentence_has_the_flags_that_it_is_given(page):
    for span in inline(page, "code_inline"):
        if span.content.startswith("matrix "):
            command, arguments = command_of(span.content.split()[1:])
            known = {"--help", *(flag for option in command.params for flag in option.opts)}
            assert {word for word in arguments if word.startswith("-")} <= known, span.content


@pytest.mark.parametrize("block", blocks("toml"), ids=str)
def test_a_job_file_loads(folder, block):
    (folder / "job.toml").write_text(block.text)
    assert load(Options(job="job.toml")).targets


def walk(command):
    examples.write_files(command.folder)
    (command.folder / "pyproject.toml").unlink()  # The guide begins outside any project.
    hook = Hook()
    command.variables["SLACK_WEBHOOK"] = hook.url
    try:
        for block in blocks("sh walk"):
            follow_block(command, block)
    finally:
        hook.close()
    db = command.folder / "results/matrix.db"
    assert sorted(sql(db, 'SELECT run, kind, "before", "after" FROM findings')) == [
        (1, "break", "1.15.1", "1.16.0"),
        (1, "fix", "1.16.0", "1.16.1"),
        (2, "break", "1.15.1", "1.16.0"),
    ]
    assert "providers" in printed(db, "results", "--run", 1)
    assert len(hook.messages) == 1
    for name in ("cells.csv", "report.html", "export-1", "repro-1", "matrix.schema.json"):
        assert (command.folder / name).exists()


def test_the_guide_can_be_followed(matrix, index):
    for version, day in RELEASES.items():
        index.add("onnxruntime", version, STAND_IN, day=day)
    walk(matrix)


@pytest.mark.slow
def test_the_guide_can_be_followed_with_the_real_releases(real):
    walk(real)


@pytest.mark.slow
@pytest.mark.parametrize(
    "block", [block for block in blocks("sh") if any(x.is_run for x in block.lines)], ids=str
)
def test_a_block_that_needs_real_tools_runs(real, block):
    for name in examples.MODELS:
        if name in block.text:
            examples.make_model(real, name, real.folder)
    examples.write_files(real.folder)
    follow_block(real, block)


@pytest.mark.slow
def test_the_readmes_questions_get_the_answers_that_it_shows(real, subtests):
    examples.write_files(real.folder, "pool.py")
    examples.make_model(real, "pool.onnx", real.folder)
    for block in blocks("sh story"):
        with subtests.test(str(block)):
            follow_block(real, block)
    report = (real.folder / "bug.md").read_text()
    for part in ("1.18.1 -> 1.19.0", "parse_model", "numpy==", "AveragePool_2", "Pad_Fusion"):
        assert part in report


@pytest.mark.parametrize(
    ("shown", "is_true"),
    [
        ("lib  status\n1.2  pass  9.1 s\n", True),
        ("lib status\n…\n1.2 passed 3 of 3; confidence 99.0%\n", True),
        ("ValueError: unknown …\n", True),
        ("lib status\n1.3 pass 0.5 s\n", False),
        ("lib status\nValueError: unknown layer\n", False),
        ("ValueError: unknown\n", False),
        ("ValueError: unknown layer\n…\nlib status\n", False),
    ],
)
def test_shown_output_may_differ_only_in_measurements_and_marked_gaps(shown, is_true):
    printed = (
        "  lib  status  \n  1.2  pass    0.5 s\n\nValueError: unknown layer\n"
        "1.2 passed 4 of 4; confidence 99.6%\n"
    )
    assert is_excerpt(shown, printed) == is_true


@pytest.mark.parametrize(
    ("title", "ratio", "verdict", "compile_time"),
    [
        ("", "0.69 (0.61 to 0.77)", "faster", ""),
        ("", "1.02 (no interval yet)", "cannot tell", ""),
        ("compile_seconds", "1.00", "same", "0.006 s (+23.3%)"),
    ],
)
def test_a_shown_comparison_holds_however_the_timings_fall(title, ratio, verdict, compile_time):
    shown = "status latency_ms ratio verdict peak_mb size\n"
    shown += "pass 0.358 ms 0.45 (0.16 to 0.70) faster 58.7 MB (-15.3%) 248 B\n\n…\nSo it ends.\n"
    row = "{:8}{:12}{:24}{:13}{:18}{:9}{}\n".format
    printed = row("status", "latency_ms", "ratio", "verdict", title, "peak_mb", "size")
    printed += row("pass", "0.281 ms", ratio, verdict, compile_time, "51.2 MB", "248 B")
    printed += "\n" + " " * 55 + "So it ends.\n"
    assert is_excerpt(shown, printed)
    assert not is_excerpt(shown, printed.replace("248 B", "249 B"))
    assert not is_excerpt(shown, printed.replace("51.2 MB", " " * 7))
