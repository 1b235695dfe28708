import pytest

BROKEN = "raise ValueError('the planted fault')"
OTHER = "raise KeyError('unrelated')"
IMPORT = ("--", "python", "-c", "import lib")


@pytest.mark.both_sandboxes(slow="process")
def test_a_sweep_names_the_break_and_the_fix_and_a_second_executes_nothing(matrix, index):
    index.history("lib", ["", "", BROKEN, BROKEN, BROKEN, "", "", ""])
    words = ("run", "--axis", "lib=1.0,1.3,1.7", *IMPORT)
    result = matrix(*words)
    assert result.code == 0
    assert result.boundaries == [("break", "lib", "1.1", "1.2"), ("fix", "lib", "1.4", "1.5")]
    broke = result.findings[0]
    assert broke["cause"] == [
        {"stage": "command", "package": "lib", "before": "1.1", "after": "1.2"}
    ]
    assert (broke["requires"], broke["works"]) == ({}, ["lib==1.1", "lib==1.5"])
    assert broke["confidence"] >= 0.99
    again = matrix(*words)
    assert (again.executed, again.reused, again.boundaries) == (
        0,
        result.executed,
        result.boundaries,
    )


def test_untestable_and_excluded_releases_leave_a_range_that_says_why(matrix, index):
    index.history("lib", ["", "", "raise SystemExit(125)"])
    index.add("lib", "1.3", requires=["lib-helper>5"])
    index.add("lib", "1.4")
    index.add("lib", "1.4.1", yanked=True)
    index.add("lib", "1.5", BROKEN)
    matrix.write(
        "job.toml",
        """
        axes.lib = ["1.0", "1.5"]
        exclude = [{ lib = "1.4" }]
        stages = [{ name = "check", run = "python -c 'import lib'" }]
        """,
    )
    (finding,) = matrix("run", "job.toml").findings
    assert (finding["before"], finding["skipped"]) == ("1.1", ["1.2", "1.3", "1.4"])
    assert all(word in finding["notes"][0] for word in ("skip", "unresolvable", "excluded"))


def test_a_shared_ancestor_is_one_finding_with_the_values_that_it_requires(matrix, index):
    index.history("lib", ["", "", "", "import sys; assert sys.argv[1] == '13', 'Resize'"])
    index.history("runtime", ["", ""])
    matrix.write(
        "job.toml",
        """
        axes = { lib = ["1.0", "1.3"], runtime = "all", opset = { values = [13, 17, 18] } }
        stages = [
            { name = "convert", run = "python -c 'import lib' {opset}", packages = ["lib"] },
            { name = "infer", run = "true", packages = ["runtime"] },
            { name = "audit", run = "true", packages = [], needs = ["convert"] },
        ]
        """,
    )
    result = matrix("run", "job.toml")
    assert result.boundaries == [("break", "lib", "1.2", "1.3")]
    assert result.findings[0]["requires"] == {"opset": ["17", "18"]}
    assert result.findings[0]["stage"] == "convert"
    assert matrix("run", "job.toml").executed == 0


def test_two_packages_that_fail_only_together_are_both_found(matrix, index):
    index.history("a", [""] * 5)
    index.history("b", [""] * 5)
    check = "import a, b; assert a.VERSION < '1.3' or b.VERSION < '1.2', 'together'"
    axes = ("--axis", "a=1.0,1.4", "--axis", "b=1.0,1.4", "--param", "mode=x,y")
    result = matrix("run", *axes, "--", "python", "-c", check)
    found = {f["axis"]: (f["after"], f["requires"]) for f in result.findings}
    assert found == {"a": ("1.3", {"b": ["1.4"]}), "b": ("1.2", {"a": ["1.4"]})}
    assert [note.split()[0] for note in result.notes if "not the cause" in note] == ["mode"]


def test_when_every_release_fails_none_is_blamed(matrix, index):
    index.history("lib", [BROKEN] * 3)
    result = matrix.plain("run", *matrix.flags, "--axis", "lib=all", *IMPORT)
    assert result.code == 0
    assert "lib is not the cause" in result.stdout
    assert "Traceback (most recent call last)" in result.stdout
    assert "BREAK" not in result.stdout


def test_flaky_releases_are_not_said_to_fail_alike(matrix, index, tmp_path_factory):
    counters = tmp_path_factory.mktemp("counters")
    flaky = (
        f"import os, tempfile; mine = os.path.join({str(counters)!r}, VERSION)\n"
        "os.makedirs(mine, exist_ok=True); tempfile.mkstemp(dir=mine)\n"
        "assert (len(os.listdir(mine)) + int(VERSION[-1])) % 2"
    )
    index.history("lib", [flaky] * 2)
    result = matrix("run", "--axis", "lib=all", "--sandbox", "process", *IMPORT)
    assert set(result.statuses("lib").values()) == {"flaky"}
    assert not result.findings and not any("fails alike" in note for note in result.notes)


def test_a_limit_that_was_hit_in_a_crowd_is_tried_alone_before_it_counts(
    matrix, index, tmp_path_factory
):
    marker = tmp_path_factory.mktemp("state") / "was-slow"
    once = (
        f"import os, time\nif not os.path.exists('{marker}'): open('{marker}', 'w'); time.sleep(99)"
    )
    index.history("lib", ["", once])
    result = matrix("run", "--sandbox", "process", "--axis", "lib=all", "--timeout", "5", *IMPORT)
    assert marker.exists()
    assert (result.statuses("lib"), result.findings) == ({"1.0": "pass", "1.1": "pass"}, [])


@pytest.mark.slow
def test_fail_on_new_raises_a_failure_once_and_an_expected_one_never(matrix, index):
    index.history("lib", ["", ""])
    job = 'axes.lib = "latest:1"\nstages = [{ name = "check", run = "python -c \'import lib\'" }]\n'
    matrix.write("job.toml", job)

    def code(rule):
        return matrix("run", "job.toml", "--fail-on", rule).code

    assert code("any") == 0
    index.add("lib", "1.2", BROKEN)
    assert [code("new"), code("new"), code("any")] == [1, 0, 1]
    index.add("lib", "1.3", BROKEN)
    assert code("new") == 0
    known = '{ lib = ">=1", signature = "planted", reason = "known" }'
    matrix.write("job.toml", job + f'expect = [{{ signature = "seen nowhere" }}, {known}]')
    assert code("any") == 0
    index.add("lib", "1.4", OTHER)
    assert code("new") == 1
    passing = matrix("run", "job.toml", "--axis", "lib=1.1")
    assert passing.notes == ["Expected to fail (known), but passes: check lib=1.1"]


def test_a_boundary_that_lies_elsewhere_under_another_value_requires_its_own(matrix, index):
    check = "import sys; assert VERSION < {'13': '1.1', '17': '1.3'}[sys.argv[1]], 'Resize'"
    index.history("lib", [check] * 4)
    result = matrix("run", "--axis", "lib=1.0,1.3", "--param", "opset=13,17", *IMPORT, "{opset}")
    found = {finding["after"]: finding["requires"] for finding in result.findings}
    assert found == {"1.1": {"opset": ["13"]}, "1.3": {"opset": ["17"]}}
    assert result.notes == []


def test_a_step_in_a_metric_names_the_value_that_it_requires(matrix, index):
    index.history("lib", ["COST = 1"] * 2 + ["COST = 2"] * 2)
    matrix.write(
        "measure.py",
        """
        import json, os, lib
        cost = lib.COST if os.environ["MATRIX_AXIS_OPSET"] == "13" else 1
        json.dump({"cost": cost}, open(os.environ["MATRIX_METRICS"], "w"))
        """,
    )
    words = ("--axis", "lib=1.0,1.3", "--param", "opset=13,17", "--metric", "cost")
    result = matrix("run", *words, "--", "python", "measure.py")
    assert result.boundaries == [("metric", "lib", "1.1", "1.2")]
    assert result.findings[0]["requires"] == {"opset": ["13"]}
