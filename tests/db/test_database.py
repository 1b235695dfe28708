import json
import sqlite3

import pandas as pd
import pytest

import matrix as public
from matrix.db.database import FORMAT, open_database
from matrix.errors import InputError

MARKUP = "[bold]it's :smile: \\x1b[2J broken"


def test_a_run_reads_alike_through_sql_pandas_and_the_commands(matrix, index):
    index.history("lib", ["", "", f'raise ValueError("{MARKUP}")'])
    words = (
        "run",
        "--axis",
        "lib=1.0,1.2",
        "--param",
        "status=x",
        "--",
        "python",
        "-c",
        "import lib",
    )
    result = matrix(*words)
    path = matrix.folder / "results/matrix.db"
    assert [file.name for file in path.parent.iterdir()] == ["matrix.db"]

    connection = sqlite3.connect(path)
    view = pd.read_sql("SELECT * FROM results WHERE origin = 'sweep'", connection)
    assert {
        json.loads(a)["lib"]: s for a, s in zip(view["axes"], view.status, strict=True)
    } == result.statuses("lib")
    assert {"job", "started_at", "seconds", "measured_at", "reused", "node", "device"} < set(view)

    frame = public.results(path).set_index("lib")
    assert frame.status.to_dict() == {"1.0": "pass", "1.1": "pass", "1.2": "fail"}
    assert set(frame["axis.status"]) == {"x"}
    assert (frame["command.seconds"] > 0).all()
    (finding,) = public.findings(path).itertuples()
    assert (finding.before, finding.after, finding.skipped) == ("1.1", "1.2", [])

    assert matrix.plain("results", "--json").findings == result.findings
    for shown in (matrix.plain("results"), matrix.plain("show", "1")):
        assert "BREAK  lib 1.1 -> 1.2" in shown.stdout
        assert "[bold]it's :smile:" in shown.stdout
        assert "\x1b" not in shown.stdout
    assert "Traceback" in matrix.plain("show", "--cell", result.cell(lib="1.2")["id"]).stdout
    assert matrix.plain("show", "99").code == 2

    with connection:
        connection.execute("UPDATE attempts SET rules = 0, signature = uid WHERE status = 'fail'")
    again = matrix(*words)
    assert (again.executed, again.findings[0]["signature"]) == (0, finding.signature)
    both = public.results(path, run="all")
    assert both.groupby("run").reused.all().to_dict() == {1: False, 2: True}
    assert public.findings(path, "all").first_seen.nunique() == 1
    with pytest.raises(public.MatrixError, match="no run of the job"):
        public.results(path, job="another")
    assert public.results(path, "all", since="2999-01-01").empty


@pytest.mark.parametrize(
    ("script", "message"),
    [
        (f"PRAGMA user_version = {FORMAT + 1}", "newer matrix"),
        ("PRAGMA application_id = 0", "some other program"),
    ],
)
def test_a_database_that_is_not_ours_to_write_is_refused_untouched(tmp_path, script, message):
    path = tmp_path / "results.db"
    with open_database(path, create=True) as db:
        db.execute(script)
    before = path.read_bytes()
    with pytest.raises(InputError, match=message), open_database(path, create=True):
        pass
    assert path.read_bytes() == before


def test_a_missing_or_mistaken_file_is_a_clear_error(tmp_path):
    with pytest.raises(public.MatrixError, match="there is no database"):
        public.results(tmp_path / "none.db")
    (tmp_path / "text.db").write_text("not a database, " * 100)
    with pytest.raises(public.MatrixError, match="no sound results database"):
        public.results(tmp_path / "text.db")
