import base64
from pathlib import Path

import pytest

from tests.watching import rows

JOB = """
    [[stages]]
    name = "talks"
    run = "yes"
    timeout = 1
    [[stages]]
    name = "forks"
    run = "bash -c 'storm() { while true; do sleep 600 & done; }; storm & storm'"
    needs = []
    [[stages]]
    name = "fills"
    run = "sh -c 'cat /dev/zero > $MATRIX_OUT/model'"
    resources.disk = "32MB"
    needs = []
    [[stages]]
    name = "points"
    run = "sh -c 'cd $MATRIX_OUT; ln -s ../.. up; mkfifo pipe; ln -s /etc/passwd $MATRIX_METRICS'"
    needs = []
    [[stages]]
    name = "follows"
    run = "sh -c 'test -z \\"$(ls -A $MATRIX_IN/points)\\"'"
"""


@pytest.mark.both_sandboxes
def test_each_unruly_stage_ends_in_a_clear_status_and_harms_no_other(matrix):
    matrix.write("job.toml", JOB)
    run = matrix("run", "job.toml", "--no-bisect")
    assert {cell["target"]: cell["status"] for cell in run.cells} == {
        "talks": "timeout",
        "forks": "fail",
        "fills": "fail",
        "follows": "pass",
    }
    said = {cell["target"]: cell["message"] for cell in run.cells}
    assert "more than 1,024 processes" in said["forks"]
    assert "more than 32 MB" in said["fills"]
    assert rows(matrix.folder, "SELECT max(length(text)) AS n FROM logs")[0]["n"] < 33 << 20
    assert not list(Path(matrix.variables["MATRIX_CACHE"], "scratch").iterdir())


@pytest.mark.both_sandboxes
def test_an_index_password_reaches_no_log_lock_database_or_stage(matrix, index):
    password = "s3cr3t/pass"
    url = index.url.replace("://", "://user:s3cr3t%2Fpass@")
    index.add("lib", "1.0")
    hook = "raise SystemExit('saw ' + ' '.join(os.environ.values()).replace('@', ' '))"
    index.add_sdist("lib", "2.0", hook=hook)
    look = "env; grep -rs s3cr3[t] $VIRTUAL_ENV .. ; true"
    run = matrix("run", "--index-url", url, "--axis", "lib=all", "--", "sh", "-c", look)
    assert run.statuses("lib") == {"1.0": "pass", "2.0": "unresolvable"}
    assert "saw " in run.cell(lib="2.0")["message"]
    assert "****" not in run.cell(lib="2.0")["message"]
    files = [*matrix.folder.rglob("*"), *Path(matrix.variables["MATRIX_CACHE"]).rglob("*")]
    texts = {path: path.read_bytes() for path in files if path.is_file() and not path.is_symlink()}
    texts["output"] = (run.stdout + run.stderr).encode()
    secrets = (b"s3cr3t", base64.b64encode(f"user:{password}".encode()))
    assert [name for name, text in texts.items() if any(s in text for s in secrets)] == []
