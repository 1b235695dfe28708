"""Runs `matrix explain`, stores its answer, and words it for the terminal and as JSON."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import asdict, dataclass
from functools import partial

from matrix.cache.directory import Cache
from matrix.config import steps
from matrix.config.options import SandboxKind
from matrix.db import answers
from matrix.db.database import Database
from matrix.db.read import Row
from matrix.diagnosis.explain.named import named_by_error
from matrix.diagnosis.explain.probes import ExplainProbes, has_tool
from matrix.diagnosis.explain.profiling import Profiling
from matrix.diagnosis.explain.question import Explanation, NoExplanation, Question
from matrix.diagnosis.explain.wrong_numbers import RUNNING_STEPS, WrongNumbers
from matrix.diagnosis.session import DiagnosisSession, open_diagnosis
from matrix.errors import InputError
from matrix.failures.status import Status
from matrix.formatting import count, printable
from matrix.progress import Progress
from matrix.report.explanations import explanation_lines
from matrix.repro.case import Case
from matrix.repro.old_steps import with_runnable_steps
from matrix.steps.instruments.names import HELD, OPERATORS, PEAK
from matrix.steps.judging.names import METRICS

Method = Callable[[], Awaitable[Explanation]]
"""One way of looking. It raises `NoExplanation` if it has no answer."""
UNPROFILED_STEPS = ("tflite-run", "edgetpu-run")
FUSED_NODE = (
    "That is from the error's text alone. If your model has no such node, an optimiser made it: "
    "matrix workaround looks for that optimiser, and matrix reduce for your own nodes."
)
BUILD_TIMES = ("compile_seconds", "import_seconds")


@dataclass(frozen=True, kw_only=True)
class ExplainOptions:
    """The flags of `matrix explain`."""

    timeout: float | None
    sandbox: SandboxKind
    address: str | None


def explain(db: Database, case: Case, options: ExplainOptions) -> Row:
    """Explain a finding or a cell, and store the answer. Returns what `--json` prints.

    Its fields are public: add to them, and never change one.
    """
    if options.timeout is not None and not 0 < options.timeout < float("inf"):
        raise InputError(f"--timeout: {options.timeout:g} is no time. Give seconds above 0.")
    question = Question.of(db, with_runnable_steps(case, Cache.default(), Progress().notice))
    for side in filter(None, (question.case.bad, question.other)):
        side.task(question.stage)
    is_timed = question.metric not in (None, *METRICS) or _ran_out_of_time(question)
    with open_diagnosis(
        db, case, "explain", sandbox=options.sandbox, address=options.address, alone=is_timed
    ) as session:
        probes = ExplainProbes(session=session, timeout=options.timeout)
        try:
            with session.progress.live():
                answer, reason = asyncio.run(_first_answer(_methods(question, probes)))
        finally:
            session.store.finish([], probes.notes)
    document = {
        "run": session.store.run,
        "executed": session.attempts.executed,
        "reused": len(session.attempts.history.reused),
        **asdict(answer),
        "tried": probes.tried,
        "reason": reason,
        "notes": probes.notes,
    }
    answers.save(db, session.store.run, case.answers_key, document, is_found=not reason)
    return document


async def suspects_of(db: Database, case: Case, session: DiagnosisSession) -> list[Row]:
    """What `explain` would name, found within another diagnosis's run, and not stored."""
    probes = ExplainProbes(session=session, timeout=None)
    answer, _ = await _first_answer(_methods(Question.of(db, case), probes))
    return answer.suspects


def summary_lines(case: Case, document: Row) -> Iterator[str]:
    """What `explain` returned, for people."""
    if document["suspects"]:
        yield from explanation_lines(document)
    else:
        yield printable(f"No explanation for {case.bad.label}: {document['reason']}")
        yield from [f"Tried: {'; '.join(document['tried'])}."] * bool(document["tried"])
        yield from map(printable, document["notes"])
    number = case.finding["id"] if case.finding else f"--cell {case.bad.cell['cell']}"
    has_operators = any(suspect["kind"] == "operator" for suspect in document["suspects"])
    if _has_model_file(case) and (case.bad.failures or (case.finding and has_operators)):
        yield f"Next: matrix reduce {number}" + f", matrix blame {number}" * bool(case.finding)
    elif case.finding:
        verbs = ["blame"] if case.workarounds else ["workaround", "blame"]
        yield "Next: " + ", ".join(f"matrix {verb} {number}" for verb in verbs)
    executed, reused = document["executed"], document["reused"]
    yield f"Run {document['run']}: {count(executed, 'attempt')} executed, {reused:,} reused."


async def _first_answer(methods: Iterator[Method]) -> tuple[Explanation, str | None]:
    reasons = []
    try:
        for method in methods:
            try:
                return await method(), None
            except NoExplanation as why:
                reasons.append(str(why))
    except NoExplanation as why:
        reasons.append(str(why))
    first, *others = dict.fromkeys(reasons)
    return Explanation(), " ".join([first, *(f"Also, {reason}" for reason in others)])


def _methods(question: Question, probes: ExplainProbes) -> Iterator[Method]:
    """The ways of looking that suit the question, the most telling first."""
    loader, metric = probes.session.loader, question.metric
    bad = question.chain(question.case.bad, loader)
    other = question.chain(question.other, loader) if question.other else None
    is_judged = question.has_other_outputs or metric in METRICS
    numbers = WrongNumbers(
        question=question, probes=probes, bad=bad, good=other, is_judged=is_judged
    )
    if is_judged:
        yield numbers.nodes
    elif other and (metric or _ran_out_of_time(question)):
        if metric and not question.is_cost and metric != "size_bytes":
            yield numbers.nodes  # It may be an accuracy.
        yield from _profiling(Profiling(question=question, probes=probes, sides=(other, bad)))
    else:

        async def named() -> Explanation:
            probes.tried.append("the stored error")
            answer = named_by_error(question)
            probes.notes += [FUSED_NODE] * (answer.suspects[0]["kind"] == "node")
            return answer

        yield named
        if question.case.bad.failures[0]["status"] == Status.FAIL:
            yield numbers.nodes


def _profiling(profiling: Profiling) -> Iterator[Method]:
    question = profiling.question
    metric, step = question.metric, question.steps[question.stage]
    if metric == "size_bytes":
        raise NoExplanation("no instrument measures the size of a file.")
    if not (metric or profiling.probes.timeout):
        raise NoExplanation("a profile needs a stage that ends. Give a --timeout that lets it.")
    if question.is_memory:
        yield from (partial(profiling.memory, clock) for clock in (HELD, PEAK))
        return
    if metric == "latency_ms" and step in UNPROFILED_STEPS:
        raise NoExplanation(f"the runtime of {step} gives Python no time by operator.")
    runs_model = step in RUNNING_STEPS or not steps.is_built_in(step)
    if (
        runs_model
        and metric not in BUILD_TIMES
        and has_tool(profiling.sides[-1].tasks[-1], OPERATORS)
    ):
        yield profiling.operators
    # A step's own functions only call its runtime, as often as fits into a second.
    if not (metric == "latency_ms" and step in RUNNING_STEPS):
        yield profiling.time


def _ran_out_of_time(question: Question) -> bool:
    return any(failure["status"] == Status.TIMEOUT for failure in question.case.bad.failures[:1])


def _has_model_file(case: Case) -> bool:
    """Whether there may be a file to reduce, as there is not for a model made inside a script."""
    tasks = case.bad.tasks.values()
    paths = (file.path.lower() for task in tasks for file in task.spec.files)
    return len(tasks) > 1 or any(path.endswith((".onnx", ".pb", ".tflite")) for path in paths)
