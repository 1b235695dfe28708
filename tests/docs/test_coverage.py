"""The manual names all that a user can write, and its links lead somewhere."""

import re

import pytest

from matrix import host
from matrix.config import steps
from matrix.config.schema import JobTable
from matrix.failures.status import Status
from tests.docs.manual import PAGES, ROOT, TOKENS, inline, lines

SURFACE = [
    line.split() for line in (ROOT / "tests/compatibility/surface.txt").read_text().splitlines()
]
SHARED_OPTIONS = "Models, inputs and references"


def section(page, heading):
    return PAGES[page].split(f"\n## {heading}\n")[1].split("\n## ")[0]


def unnamed(names, text):
    """Those that are in no span or block of code."""
    code = " ".join(re.findall(r"```.*?```|`[^`]+`", text, re.DOTALL))
    return {name for name in names if not re.search(rf"(?<![\w-]){name}(?![\w-])", code)}


def anchors(page):
    tokens = TOKENS[page]
    titles = (tokens[at + 1].content for at, t in enumerate(tokens) if t.type == "heading_open")
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_to_a_file_and_a_heading(page):
    for link in inline(page, "link_open", "image"):
        address = link.attrGet("href") or link.attrGet("src")
        if "://" not in address:
            name, _, anchor = address.partition("#")
            path = ((ROOT / page).parent / name).resolve() if name else ROOT / page
            assert path.exists(), address
            assert not anchor or anchor in anchors(str(path.relative_to(ROOT))), address


def test_the_readme_lists_every_page():
    listed = section("README.md", "Docs")
    assert [page for page in PAGES if page.startswith("docs/") and f"({page})" not in listed] == []


def test_every_command_and_shipped_job_has_an_example():
    commands = {
        " ".join(words) for words in SURFACE if words[0] == "matrix" and words[-1][0] != "-"
    }
    jobs = {f"matrix run {path.stem}" for path in host.shipped("jobs").glob("*.toml")}
    shown = {" ".join(line.words[:length]) for line in lines() for length in (1, 2, 3)}
    assert (commands | jobs) - shown == set()


@pytest.mark.parametrize("name", steps.names())
def test_a_step_has_a_section_with_its_options_and_their_choices(name):
    text = section("docs/steps.md", f"`{name}`")
    shared = ("model", "inputs", "reference", "rtol", "atol", "threads")
    assert not unnamed(shared, section("docs/steps.md", SHARED_OPTIONS))
    options = steps.declaration(name).options
    assert not unnamed(options.keys() - shared, text)
    assert not unnamed(
        (c for option in options.values() for c in option.choices), PAGES["docs/steps.md"]
    )


def test_every_key_and_status_of_a_job_is_in_its_reference():
    schema = JobTable.model_json_schema()
    keys = [key for table in (schema, *schema["$defs"].values()) for key in table["properties"]]
    assert not unnamed([*keys, *Status], PAGES["docs/jobs.md"])


def test_every_column_and_field_of_a_result_is_in_its_reference():
    names = [words[-1] for words in SURFACE if words[0] in ("view", "json")]
    assert not unnamed(names, PAGES["docs/results.md"])


def test_the_architecture_names_every_part():
    parts = [path for path in (ROOT / "matrix").glob("[a-z]*") if path.name != "py.typed"]
    assert not unnamed([path.name for path in parts], PAGES["docs/architecture.md"])
