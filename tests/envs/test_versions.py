from datetime import date

import pytest

from matrix.envs.releases import pythons_with_wheels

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


def test_a_past_day_gets_no_python_that_had_no_wheels_yet():
    minors = ["3.6", "3.11", "3.12", "3.13"]
    assert pythons_with_wheels(minors, date(2024, 6, 14))[-1] == "3.12"
    assert pythons_with_wheels(minors, date(2023, 11, 1))[-1] == "3.11"
    assert pythons_with_wheels(minors, date(2017, 1, 1)) == ["3.6"]
