"""Values as the rows and JSON that the database stores.

Every stored name is written out here, so that renaming a field cannot change the format.
"""

from typing import Any

from matrix.config.job import AxisSpec, Job, Pattern, Stage
from matrix.envs.index_settings import CondaChannel, IndexSettings
from matrix.failures.judge import Fault
from matrix.records import Attempt, Finding

Json = dict[str, Any]


def attempt_row(attempt: Attempt) -> Json:
    """The columns of `attempts` that an attempt itself gives."""
    return {
        "uid": attempt.uid,
        "key": attempt.key,
        "run": attempt.run,
        "lineage": attempt.lineage,
        "status": attempt.status,
        "metrics": attempt.metrics,
        "alone": attempt.alone,
        "node": attempt.node,
        "started_at": attempt.started_at,
        "finished_at": attempt.finished_at,
        "device": attempt.device,
        "held": attempt.held,
        **fault_columns(attempt.fault),
    }


def fault_columns(fault: Fault | None) -> Json:
    """The columns `signature` and `message`."""
    return {"signature": fault and fault.signature, "message": fault and fault.message}


def finding_row(finding: Finding) -> Json:
    """The columns of `boundaries`, but for its run and its cells."""
    metric = finding.metric
    return {
        "kind": finding.kind,
        "axis": finding.axis,
        "before": finding.before,
        "after": finding.after,
        "stage": finding.stage,
        "confidence": finding.confidence,
        "evidence": finding.evidence,
        "attempt": finding.attempt and finding.attempt.uid,
        "skipped": finding.skipped,
        "requires": finding.requires,
        "cause": [
            {"stage": c.stage, "package": c.package, "before": c.before, "after": c.after}
            for c in finding.cause
        ],
        "rate": finding.rate,
        "metric": metric
        and {
            "name": metric.name,
            "before": metric.before,
            "after": metric.after,
            "direction": metric.direction,
            "ratio": metric.ratio,
        },
        "works": finding.works,
        "notes": finding.notes,
    }


def job_json(job: Job) -> Json:
    """A resolved job without its tokens, for `runs.spec`."""
    return {
        "name": job.name,
        "file": job.file and str(job.file),
        "place": job.place,
        "folder": str(job.folder),
        "axes": {name: _axis(axis) for name, axis in job.axes.items()},
        "stages": {name: _stage(stage) for name, stage in job.stages.items()},
        "excludes": list(map(_pattern, job.excludes)),
        "expects": list(map(_pattern, job.expects)),
        "python": job.python,
        "as_of": job.as_of,
        "pre": job.pre,
        "sample": job.sample,
        "indexes": _indexes(job.indexes),
    }


def _axis(axis: AxisSpec) -> Json:
    return {
        "name": axis.name,
        "kind": axis.kind,
        "selection": axis.selection,
        "packages": axis.packages,
        "extras": axis.extras,
        "url": axis.url,
        "targets": axis.targets,
        "ends": axis.ends,
    }


def _stage(stage: Stage) -> Json:
    return {
        "name": stage.name,
        "step": stage.step,
        "command": stage.command,
        "options": stage.options,
        "ancestors": stage.ancestors,
        "axes": stage.axes,
        "installs": stage.installs,
        "requirements": stage.requirements,
        "tools": stage.tools,
        "files": stage.files,
        "python": stage.python,
        "image": stage.image,
        "env": stage.env,
        "pass_env": stage.pass_env,
        "network": stage.network,
        "resources": stage.resources,
        "device": stage.device,
        "timeout": stage.timeout,
        "memory": stage.memory,
        "fail_if_log": stage.fail_if_log,
        "constraints": stage.constraints,
    }


def _pattern(pattern: Pattern) -> Json:
    return {"axes": pattern.axes, "signature": pattern.signature, "reason": pattern.reason}


def _indexes(indexes: IndexSettings) -> Json:
    return {
        "default": indexes.default,
        "extra": indexes.extra,
        "find_links": indexes.find_links,
        "registries": [
            {
                "url": r.url,
                "packages": r.packages,
                "dates_from": r.dates_from,
                "token_env": r.token_env,
            }
            for r in indexes.entries
        ],
        **({"channels": list(map(_channel, indexes.channels))} if indexes.channels else {}),
    }


def _channel(channel: CondaChannel) -> Json:
    return {"url": channel.url, "template": channel.template}
