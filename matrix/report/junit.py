"""A run for a CI server: a suite for each target, and a case for each swept cell."""

import re
from collections.abc import Sequence
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from matrix.db import read
from matrix.db.read import Row
from matrix.failures.status import Status
from matrix.formatting import describe, error_of, printable
from matrix.report.contents import ReportContents
from matrix.report.finding import finding_text

LOG_CHARACTERS = 4000
COUNTED = {"failures": "failure", "errors": "error", "skipped": "skipped"}


def junit(contents: ReportContents) -> str:
    """Return a run as JUnit XML."""
    run = contents.run
    root = Element("testsuites", name=run["job"])
    for target in dict.fromkeys(cell["target"] for cell in contents.swept):
        suite = SubElement(root, "testsuite", name=target, timestamp=run["started_at"][:19])
        suite.extend(_case(contents, c) for c in contents.swept if c["target"] == target)
    if reason := _why_not_success(contents):
        suite = SubElement(root, "testsuite", name="matrix")
        case = SubElement(suite, "testcase", name="the run", classname=run["job"], time="0")
        SubElement(case, "error", message=reason)
    said = [*(finding_text(finding).plain for finding in contents.findings), *run["notes"]]
    said += [verdict for table in contents.baseline_tables for verdict in table.verdicts()]
    SubElement(root[0], "system-out").text = "\n\n".join(said)
    for element in (root, *root):
        element.attrib |= _totals(list(element.iter("testcase")))
    del root.attrib["skipped"]  # Jenkins's schema allows it on a suite only.
    indent(root)
    # XML has no way to write these characters, not even escaped.
    text = re.sub("[\ufffe\uffff]", "", printable(tostring(root, encoding="unicode")))
    return f'<?xml version="1.0" encoding="utf-8"?>\n{text}\n'


def _case(contents: ReportContents, cell: Row) -> Element:
    status, job = Status(cell["status"]), contents.run["job"]
    case = Element(
        "testcase",
        name=describe(cell["axes"]) or cell["target"],
        classname=f"{job}.{cell['target']}",
        time=f"{cell['seconds']:.3f}",
    )
    what = f"{status} at {cell['stage']}: {cell['signature'] and error_of(cell)}"
    if status is Status.ERROR or (status.is_failure and not cell["expected"]):
        tag = "failure" if status.is_failure else "error"
        log = read.cell_log(contents.db, cell["cell"], LOG_CHARACTERS)
        SubElement(case, tag, type=status, message=what).text = log or cell["message"]
    elif status is not Status.PASS:
        expected = f"expected ({cell['expected']}): " if cell["expected"] else ""
        SubElement(case, "skipped", message=expected + what)
    return case


def _why_not_success(contents: ReportContents) -> str | None:
    """Cells that were never run, or all skipped, must not read as a success."""
    if not contents.run["finished_at"]:
        return "It has not finished."
    tested = any(Status(cell["status"]).is_evidence for cell in contents.swept)
    return None if tested else "No cell could be tested."


def _totals(cases: Sequence[Element]) -> dict[str, str]:
    seconds = sum(float(case.attrib["time"]) for case in cases)
    counts = {n: sum(case.find(tag) is not None for case in cases) for n, tag in COUNTED.items()}
    totals = {"tests": len(cases), "time": f"{seconds:.3f}", **counts}
    return {name: str(total) for name, total in totals.items()}
