import sys
from itertools import combinations

from matrix.config.load import load
from matrix.config.options import Options
from matrix.runner.cells import sample, sweep

SWEPT = {name: list("01234") for name in "abcdef"}


def job(folder, more=""):
    axes = "".join(f"axes.{name}.values = [0, 1, 2, 3, 4]\n" for name in SWEPT)
    stage = 'stages = [{ name = "all", run = "true {a} {b} {c} {d} {e} {f}" }]\n'
    (folder / "job.toml").write_text(axes + stage + more)
    return load(Options(job=str(folder / "job.toml"), python=sys.executable))


def pairs(cells):
    return {pair for cell in cells for pair in combinations(cell.axes, 2)}


def test_six_axes_of_five_values_have_every_pair_in_at_most_45_cells(tmp_path):
    cells = sample(job(tmp_path), SWEPT)
    assert len(cells) <= 45
    assert len(pairs(cells)) == 15 * 25


def test_it_covers_exactly_the_pairs_that_the_exclusions_leave(tmp_path):
    """Together the first two rule out a=0 with c=0, which neither names."""
    excludes = "exclude = [{a=0, b=[0,1]}, {c=0, b=[2,3,4]}, {d=1, e=1, f=[0,1,2,3]}]"
    narrowed = job(tmp_path, excludes)
    cells, every = sample(narrowed, SWEPT), sweep(narrowed, SWEPT)
    assert set(cells) <= set(every)
    assert pairs(cells) == pairs(every)
    assert (("a", "0"), ("c", "0")) not in pairs(cells)


def test_the_search_after_a_sample_finds_each_boundary_of_a_fault_of_two_axes(matrix, index):
    """Two other axes cause a second fault with the same message."""
    for name in "ab":
        index.history(name, [""] * 5)
    fault = "test {a}{b} = $(echo {a}{b} | grep -E '1.[34]1.[234]') 2>&-"
    words = ["--axis", "a=1.0,1.1,1.4", "--axis", "b=1.0,1.4", "--sample", "pairwise"]
    words += [word for name in "xyz" for word in ("--param", f"{name}=0,1,2")]
    script = f"if {fault} || test {{x}}{{y}} = 22; then echo 'error: planted'; exit 1; fi"
    run = matrix("run", *words, "--", "sh", "-c", script)
    assert len(run.swept) <= 15
    found = {f["axis"]: (f["before"], f["after"], f["requires"]) for f in run.findings}
    assert found["a"] == ("1.2", "1.3", found["a"][2] | {"b": ["1.4"]})
    assert found["b"] == ("1.1", "1.2", found["b"][2] | {"a": ["1.4"]})

    plan = matrix("run", *words, "--dry-run", "--", "sh", "-c", script)
    assert [
        cell["axes"] for cell in plan.cells if cell["axes"] not in [c["axes"] for c in run.swept]
    ] == []
    assert plan.estimate == {"attempts": 0, "seconds": 0, "download_bytes": 0}
    index.add("a", "2.0")
    index.pages["a"][-1]["size"] = 5000
    more = matrix("run", *words, "--axis", "a=2.0", "--dry-run", "--", "sh", "-c", script).estimate
    assert (more["attempts"] > 0, more["seconds"] > 0, more["download_bytes"]) == (True, True, 5000)
