import pytest

RELEASES = ["1.9.0", "1.9.1", "1.10.0", "1.10.1", "1.10.2", "1.11", "1.11.1", "2.0.0rc1"]


@pytest.mark.parametrize(
    ("values", "swept"),
    [
        ("=1.10.0, 1.9.1", ["1.9.1", "1.10.0"]),
        ("=1.10", ["1.10.1"]),
        ("=1.11", ["1.11"]),
        ("==1.10.2", ["1.10.2"]),
        (">=1.9,<1.11", ["1.9.0", "1.9.1", "1.10.1"]),
        ("===1.10.*", ["1.10.0", "1.10.1"]),
        ("=latest:2", ["1.10.1", "1.11.1"]),
        ("=latest:2 --pre", ["1.11.1", "2.0.0rc1"]),
        ("=all", ["1.9.0", "1.9.1", "1.10.0", "1.10.1", "1.11", "1.11.1"]),
    ],
)
def test_a_selection_sweeps_the_releases_that_it_means(matrix, index, values, swept):
    for version in RELEASES:
        index.add("my-lib", version, yanked=version == "1.10.2")
    values, _, flag = values.partition(" --")
    flags = ["--pre"] * bool(flag)
    plan = matrix("run", "--axis", f"My_Lib{values}", *flags, "--dry-run", "--", "true")
    assert [cell["axes"] for cell in plan.cells] == [{"my-lib": version} for version in swept]
