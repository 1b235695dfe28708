"""What is said of a reduction, on the terminal and as JSON."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from matrix.db.read import Row
from matrix.handover.case import Case
from matrix.reduce.reduction import Reduction, Smallest
from matrix.words import count, error_line, printable

LISTED = 12


@dataclass(frozen=True)
class Summary:
    case: Case
    anonymized: bool
    reduction: Reduction
    smallest: Smallest
    files: list[Path]

    def document(self) -> Row:
        """Its fields are public: add to them, and never change one."""
        attempts, smallest = self.reduction.tools.attempts, self.smallest
        fault = smallest.verdict.bad and smallest.verdict.bad.fault
        return {
            "run": attempts.store.run,
            "executed": attempts.executed,
            "reused": len(attempts.history.reused),
            "candidates": self.reduction.candidates,
            "nodes_before": smallest.nodes_before,
            "nodes": [{"operator": operator, "name": name} for operator, name in smallest.nodes],
            "signature": fault and fault.signature,
            "anonymized": self.anonymized,
            "files": list(map(str, self.files)),
            "notes": self.reduction.notes,
        }

    def lines(self) -> Iterator[str]:
        facts, case, nodes = self.document(), self.case, self.smallest.nodes
        yield printable(
            f"Reduced {self.smallest.source} from {count(facts['nodes_before'], 'node')} "
            f"to {len(nodes):,}, in {count(facts['candidates'], 'candidate')}:"
        )
        yield from (
            printable(f"  {operator}  {name}".rstrip()) for operator, name in nodes[:LISTED]
        )
        if len(nodes) > LISTED:
            yield f"  and {len(nodes) - LISTED:,} more"
        cell = case.bad.cell["cell"]
        if case.finding:
            yield printable(f"It passes with {case.good.label}, and fails with {case.bad.label}:")
        else:
            yield f"It fails as cell {cell} does:"
        if fault := self.smallest.verdict.bad and self.smallest.verdict.bad.fault:
            yield f"  {error_line(fault.signature, fault.message)}"
        yield from map(printable, facts["notes"])
        yield printable(f"Wrote {', '.join(facts['files'])}.")
        if self.anonymized:
            yield "Weights, inputs, names and metadata were replaced, and the fault survived."
        else:
            yield "They hold names and values of the original. --anonymize replaces those."
        subject = case.name if case.finding else f"--cell {cell}"
        yield f"Next: matrix repro {subject}"
        executed = count(facts["executed"], "attempt")
        yield f"Run {facts['run']}: {executed} executed, {facts['reused']:,} reused."
