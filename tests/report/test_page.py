"""The HTML report, in a real browser."""

import os
from contextlib import closing

import pytest

from tests.db import planted
from tests.report.browser import EXECUTABLE, chromium


@pytest.fixture(scope="module")
def browser():
    if not EXECUTABLE:
        reason = "there is no chromium"
        pytest.fail(f"{reason}, and CI must test it") if os.getenv("CI") else pytest.skip(reason)
    with chromium() as running:
        yield running


@pytest.fixture
def show(browser, tmp_path):
    """Opens a database's report, and checks in the end that it had no error and no request."""
    output, complaints, requests = tmp_path / "report.html", [], set()
    with closing(browser.new_page()) as page:
        page.set_default_timeout(300_000)  # A busy machine is no failure.
        page.on("pageerror", complaints.append)
        page.on("console", complaints.append)
        page.on("request", lambda request: requests.add(request.url))

        def open_report(db, *words):
            planted.printed(db, "report", "--output", output, *words)
            page.goto(output.as_uri())
            return page

        yield open_report
    assert (complaints, requests) == ([], {output.as_uri()})


def texts(page, selector):
    return [" ".join(text.split()) for text in page.locator(selector).all_inner_texts()]


def test_the_demo_leads_from_its_finding_to_a_cells_log_and_lock(show, tmp_path):
    page = show(planted.demo(tmp_path / "demo.db"))
    assert page.locator("section").first.get_attribute("id") == "findings"
    assert texts(page, ".finding h3") == [
        "BREAK tensorflow 2.15.1 → 2.16.1 at convert, only with route from_keras"
    ]
    assert texts(page, ".strip li")[2:4] == ["2.15.1 ✓ pass swept", "→ 2.16.1 ✕ fail 1 probe 1"]
    assert texts(page, ".heat tbody tr") == [
        "saved_model" + " ✓ 4 pass" * 5,
        "from_keras" + " ✓ 4 pass" * 3 + " ✕ 4 fail 1" * 2,
    ]
    assert "'output_names'" in page.inner_text(".legend")
    assert page.get_by_label("Metric", exact=True).input_value() == "infer.latency_ms"

    page.locator(".heat button").last.click()
    page.locator(".choices button").first.click()
    assert "Traceback" in page.inner_text("[open] > .log")
    assert "tensorflow-cpu==2.17.1" in page.inner_text("[open] > .lock").splitlines()
    assert texts(page, "summary") == ["export pass", "convert fail", "infer not reached"]
    page.keyboard.press("Escape")
    assert page.locator("#panel").is_hidden()


def test_the_demos_heat_map_takes_any_two_axes_and_holds_the_others(show, tmp_path):
    page = show(planted.demo(tmp_path / "demo.db"))
    page.get_by_label("Columns").select_option("opset")
    page.get_by_label("Rows").select_option("onnxruntime")
    assert texts(page, ".heat button") == ["✕ 2 fail 1 ✓ 8 pass"] * 4
    page.get_by_label("route", exact=True).select_option("saved_model")
    assert texts(page, ".heat button") == ["✓ 5 pass"] * 4
    page.get_by_label("Rows").select_option("opset")
    assert texts(page, ".heat [scope=col]") == ["1.17.3", "1.20.1"]
    page.get_by_label("Columns").select_option("tensorflow")
    page.get_by_label("with the cells of searches").check()
    assert texts(page, ".heat [scope=col]")[2:5] == ["2.15.1", "2.16.1", "2.16.2"]


def test_a_night_shows_its_history_and_what_changed(show, tmp_path):
    page = show(planted.nights(tmp_path / "nights.db"))
    assert texts(page, ".age") == ["new in this run"]
    assert texts(page, ".history tbody tr") == [
        "✓ pass 5 5 6",
        "✕ fail at check OSError: moved 1",
        "✕ fail at check TypeError: new 1",
        "✕ fail at check KeyError: old 1 1",
    ]
    fills = page.locator(".heat button > span").evaluate_all(
        "spans => spans.map(span => getComputedStyle(span).backgroundColor)"
    )
    assert len(set(fills)) == 3, "a pass, and a colour for each signature"
    page.locator("#history li", has_text="fixed").get_by_role("button").click()
    assert "onnx=1.9.0opset=13" in page.inner_text("#panel")
    page.locator("#panel summary", has_text="build").click()
    assert "in run 1, and was reused" in texts(page, "#panel details")[0]


def test_the_chart_has_a_dot_for_each_passing_attempt_and_none_for_a_probe(show, tmp_path):
    page = show(planted.nights(tmp_path / "nights.db"))
    dots = sorted(map(float, page.locator(".dot title").all_text_contents()))
    assert dots == [0.09, 0.13, 1.13, 2.09, 2.13, 2.5, 3.09]
    page.get_by_label("A line for each").select_option("opset")
    assert texts(page, ".key") == ["opset=9", "opset=13"]
    page.get_by_label("A line for each").select_option("")
    page.get_by_label("Metric", exact=True).select_option("build.seconds")
    assert page.locator(".dot").count() == 5, "nine cells share five builds"


def test_the_page_opens_with_its_verdict_and_tolerance_and_joins_no_single_samples(show, tmp_path):
    page = show(planted.nights(tmp_path / "nights.db"))
    assert texts(page, "header .verdicts li") == [
        "Going from onnx 1.15.0 to 1.16.0 breaks check, only with opset 13."
    ]
    assert page.locator("figure > svg polyline, .interval").count() == 0

    world = planted.Planted(tmp_path / "judged.db")
    world.begin({"lib": ["1", "2"]})
    for version, atol in (("1", 0.0001), ("2", 0.002)):
        world.cell({"lib": version}, rtol=0.001, atol=atol)
    page = show(world.done())
    assert texts(page, ".verdicts li") == ["Every cell passes."]
    assert "rtol 0.001 and atol 0.0001 to 0.002 at check" in page.inner_text("header")


def test_a_comparison_draws_its_intervals(show, tmp_path):
    page = show(planted.real(tmp_path / "real.db", 4))
    assert "lib=1.1 is slower than lib=1.0" in page.inner_text(".verdicts")
    assert page.locator(".baseline .ratio.higher .interval").count() == 1
    assert page.locator("#metrics .interval").count() == 2
    assert page.locator("#metrics figure > svg polyline").count() == 1
    page.locator(".baseline button").last.click()
    assert "lib=1.1" in page.inner_text("#panel")


def test_a_search_from_one_cell_is_laid_out_and_its_mismatch_is_charted(show, tmp_path):
    world = planted.Planted(tmp_path / "outwards.db")
    world.begin({"lib": ["1.1"]}, verb="bisect")
    world.cell({"lib": "1.1"}, "mismatch", "mismatch: y differs", max_error=2.0)
    world.cell({"lib": "1.0"}, origin="search", max_error=0.5)
    page = show(world.done())
    assert sorted(page.locator(".dot title").all_text_contents()) == ["0.5", "2"]
    page.get_by_label("with the cells of searches").check()
    assert texts(page, ".heat [scope=col]") == ["1.0", "1.1"]


def test_users_text_stays_text_all_over_the_page(show, tmp_path):
    page = show(planted.hostile(tmp_path / "hostile.db"))
    page.locator(".after .tile").click()
    for place in ("h1", ".finding", ".notes", ".heat", ".legend", ".history", "[open] > .log"):
        assert "</script><img src=x onerror=" in page.inner_text(place), place
    assert "{{ 7 * 7 }}" in page.inner_text("h1")
    assert page.locator("img, a").count() == 0
    assert page.locator("script").count() == 3


def test_commits_are_shown_in_the_order_of_probing_and_a_metric_as_its_number(show, tmp_path):
    world, commits = planted.Planted(tmp_path / "git.db"), [letter * 40 for letter in "fcea"]
    world.begin({"tvm": commits[:2]}, verb="bisect")
    origins, sizes = ("sweep", "sweep", "search", "search"), (1.0, 3.0, 3.0, 1.0)
    cells = [
        (commit, world.cell({"tvm": commit}, origin=origin, size=size))
        for commit, origin, size in zip(commits, origins, sizes, strict=True)
    ]
    shift = {"name": "check.size", "before": 1, "after": 3, "direction": "up", "ratio": 3}
    world.finding("tvm", cells[3], cells[2], kind="metric", metric=shift)
    page = show(world.done())
    assert texts(page, ".tile") == [
        "ffffffffff ✓ 1 swept",
        "cccccccccc ✓ 3 swept",
        "eeeeeeeeee ✓ 3 probe 1",
        "aaaaaaaaaa ✓ 1 probe 2",
    ]
    assert "in the order of probing" in page.inner_text(".finding")
    assert "check.size goes up" in page.inner_text(".finding")


def test_a_finding_on_dates_that_no_cell_records_shows_its_two_sides(show, tmp_path):
    world = planted.Planted(tmp_path / "drift.db")
    world.begin({"lib": ["1.0"]})
    tonight = world.cell({"lib": "1.0"}, "fail", "ImportError: moved")
    replayed = world.cell({"lib": "1.0"}, origin="probe")
    world.finding("date", ("last night", replayed), ("tonight", tonight))
    page = show(world.done())
    assert texts(page, ".strip li") == ["last night ✓ pass before", "→ tonight ✕ fail 1 after"]


def test_a_wide_map_is_still_readable_without_colour_and_a_long_log_keeps_its_ends(show, tmp_path):
    world, versions = planted.Planted(tmp_path / "wide.db"), [f"1.{n}" for n in range(20)]
    world.begin({"lib": versions})
    for version in versions[:-2]:
        world.cell({"lib": version})
    world.cell({"lib": "1.18"}, "unresolvable", "no wheel")
    world.cell({"lib": "1.19"}, "fail", f"first {'x' * 1_000_000} last")
    page = show(world.done())
    assert texts(page, ".heat button") == [*"✓" * 18, "1", "2"]
    page.locator(".heat button").last.click()
    log = page.inner_text("[open] > .log")
    assert log.startswith("the log of check\nfirst") and log.endswith("x last")
    assert "characters are left out here" in log


@pytest.mark.parametrize("cells", [0, 1])
def test_a_run_that_has_only_begun_says_so(show, tmp_path, cells):
    world = planted.Planted(tmp_path / "begun.db")
    world.begin({}, finished=False)
    if cells:
        world.cell({})
    page = show(world.done())
    assert "has not finished" in page.inner_text("header")
    assert texts(page, ".heat button") == ["✓ pass"] * cells
    assert page.locator("#metrics").is_hidden()
