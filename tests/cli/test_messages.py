import re

import pytest

from matrix.formatting import error_line


@pytest.mark.parametrize("words", [["run"], ["forget"], ["show"], ["cluster", "start"]])
def test_help_shows_no_python_type(matrix, words):
    shown = matrix.plain(*words, "--help").stdout
    assert "--help" in shown
    assert not re.search(r"<(bool|int|str|list)", shown)


@pytest.mark.parametrize(
    ("signature", "message", "shown"),
    [
        ("E: off by <n>", "E: off by 0.25", "E: off by 0.25"),
        ("E: no model.onnx", "E: no /data/model.onnx", "E: no /data/model.onnx"),
        ("E: a <n>", "E: a\n  0.5", "E: a 0.5"),
        (
            "mismatch: output y differs by <n>",
            "mismatch: output y differs by 0.25\n  y: max error 0.25\n  z: max error 0",
            "mismatch: output y differs by 0.25; y: max error 0.25; z: max error 0",
        ),
        ("AssertionError in a.py:f: x", "AssertionError", "AssertionError in a.py:f: x"),
        ("AssertionError in a.py:f: x < <n>", "AssertionError", "AssertionError"),
        ("Because a needs b", "No solution:\n  Because a needs b\n\nhint", "Because a needs b"),
    ],
)
def test_an_error_is_shown_as_it_was_written(signature, message, shown):
    assert error_line(signature, message) == shown


@pytest.mark.slow
def test_no_report_shows_a_placeholder_of_a_signature(matrix, index):
    index.history(
        "lib", ["", "raise ValueError('off by 0.2534')", "raise KeyError('at 0x7f00aa11')"]
    )
    words = ("--axis", "lib=all", "--param", "p=1,2", "--", "python", "-c", "import lib")
    texts = [matrix.plain("run", *matrix.flags, *words).stdout, matrix.plain("show", "2").stdout]
    matrix("run", "--axis", "lib=1.0", *words[2:])
    texts.append(matrix.plain("results", "--compare", "1").stdout)
    for name in ("report.md", "junit.xml"):
        matrix.plain("report", "--run", "1", "--output", name)
        texts.append((matrix.folder / name).read_text())
    for text in texts:
        assert "off by 0.2534" in text
        assert not re.search(r"(<|&lt;)(n|address)(>|&gt;)", text)
