"""A built-in step as a few lines in its tool's own API, which run without matrix."""

import json
import math
import re
import shlex
import struct
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

from jinja2 import Environment, PackageLoader, StrictUndefined

from matrix.config import steps
from matrix.db.tasks import StoredTask
from matrix.executor.task import judge_name
from matrix.failures.status import Status
from matrix.repro.case import Case
from matrix.repro.script_data import ScriptData, options_of, step_of
from matrix.steps import _flatbuffer, _tensorflow, _tensors, onnxruntime, tvm

READS = {
    "onnxruntime": ("model.onnx",),
    "tvm": ("model.onnx", "model.tflite"),
    "iree": ("model.onnx",),
    "iree_run": ("model.vmfb",),
    "tf2onnx": ("saved_model",),
    "tflite": ("saved_model",),
    "tflite_run": ("model.tflite",),
    "nuitka": (),
}
"""The steps that have a template in `templates/scripts`, with the models that each can read."""
RUNTIMES = ("onnxruntime", "tvm", "iree_run", "tflite_run")
WRITES = {"tf2onnx": ".onnx", "tflite": ".tflite", "iree": ".vmfb"}
MODULES = ("base64", "os", "pathlib", "resource", "subprocess", "sys", "time", "timeit")
UNREADABLE = (OSError, EOFError, ValueError, IndexError, BadZipFile, struct.error)
"""An earlier stage's file may be anything: that it is no model can be the very fault."""
PROVIDERS = {"tensorrt": "Tensorrt", "openvino": "OpenVINO", "dnnl": "Dnnl", "xnnpack": "Xnnpack"}


@dataclass(kw_only=True)
class ToolScripts:
    """Writes a script for each step, from that of the cause to the one that fails."""

    case: Case
    data: ScriptData
    _written: dict[str, str] = field(default_factory=dict)
    """The file that the script of each stage writes for the next."""

    @property
    def stages(self) -> list[StoredTask]:
        """The failing stage, after the earlier ones whose packages matter and all between."""
        side = self.data.side
        if side.stage not in side.tasks:
            return []
        causes = {change["stage"] for change in (self.case.finding or {}).get("cause", ())}
        last = side.tasks[side.stage]
        return [
            task
            for task in last.route.values()
            if task is last or causes & {one.stage for one in task.route.values()}
        ]

    def all(self) -> dict[str, str]:
        """The script of each stage that can have one, by its stage."""
        scripts = {}
        for task in self.stages:
            with suppress(*UNREADABLE):
                if script := self._script(task):
                    scripts[task.stage] = script
        return scripts

    def _script(self, task: StoredTask) -> str | None:
        if (step := step_of(task) or "") not in READS:
            return None
        options, data = _options(task), self.data
        names = ("model.keras", "model.h5") if options.get("route") == "from_keras" else READS[step]
        found = data.find(task, *names)
        if names and not found:
            return None
        needs_inputs = step in RUNTIMES or step == "iree" or options.get("precision") == "int8"
        if needs_inputs and not data.batches(task):
            return None
        facts = self._facts(task, *found) if found else {}
        if "names" in facts and len(facts["names"]) != len(data.batches(task)[0]):
            return None
        if step in RUNTIMES and not (facts := self._with_check(task, facts)):
            return None
        data.preamble.clear()
        if found:
            facts["model"] = self._written.get(found[0].stage) or data.model(*found)
        if step in WRITES:
            facts["target"] = self._written[task.stage] = f"from-{task.stage}{WRITES[step]}"
        is_last = task.stage == data.side.stage
        template = _templates().get_template(f"{step}.py.j2")
        body = template.render(
            options=options,
            metric=self._metric if is_last else None,
            preamble=data.preamble,
            inputs=lambda batch=0: data.inputs(task, batch, facts.get("names")),
            shapes={n: x.shape for batch in data.batches(task)[:1] for n, x in batch.items()},
            threads=options.get("threads") or math.ceil(task.spec.resources["cpu"]),
            **facts,
        )
        imports = "".join(
            f"import {name}\n" for name in MODULES if re.search(rf"(?<![\w.\"'/-]){name}\.\w", body)
        )
        return re.sub(r"\n{3,}", "\n\n", f"{imports}\n{body}").strip()

    @property
    def _metric(self) -> str | None:
        metric = (self.case.finding or {}).get("metric")
        return metric["name"].rpartition(".")[2] if metric else None

    def _with_check(self, task: StoredTask, facts: dict[str, Any]) -> dict[str, Any]:
        """Add the batches to run and what to compare. Nothing if wrong numbers cannot be shown."""
        side, deviation = self.data.side, None
        last = self.case.last_task(side)
        is_judged = last.stage == judge_name(task.stage)
        if is_judged and not (deviation := self.data.deviation(task, last)):
            return {}
        if not is_judged and any(failure["status"] == Status.MISMATCH for failure in side.failures):
            return {}
        every = range(1 if self._metric else len(self.data.batches(task)))
        return facts | {
            "deviation": deviation,
            "batches": [deviation.batch] if deviation else every,
        }

    def _facts(self, task: StoredTask, writer: StoredTask, model: Path) -> dict[str, Any]:
        """What a template needs to know, which the step itself found out as it ran."""
        options, stages = _options(task), self.data.side.cell["stages"]
        log = next((stage["log"] for stage in stages if stage["stage"] == task.stage), None) or ""
        signature = model.with_name(_tensorflow.SIGNATURE)
        facts: dict[str, Any] = {
            "format": model.suffix[1:],
            "signature": signature.read_text(errors="replace") if signature.exists() else None,
        }
        match step_of(task):
            case "onnxruntime":
                choice = onnxruntime.STEP.choice(options)
                facts["provider"] = PROVIDERS.get(choice, choice.upper()) + "ExecutionProvider"
                facts["level"] = onnxruntime.LEVELS.get(options["optimization"])
                facts["is_renamed"] = step_of(writer) not in ("onnx", "reducing.onnx_model")
            case "tvm":
                facts["is_relay"] = "Front end: relay" in log
                facts["machine"] = tvm.TARGETS[options["target"]]
            case "iree":
                given = next(iter(self.data.batches(task)), {}).values()
                facts["has_doubles"] = any(x.dtype == "float64" for x in given)
            case "iree_run":
                facts["names"] = json.loads(model.with_suffix(".vmfb.json").read_text())["inputs"]
        if model.suffix == ".tflite":
            interface = _flatbuffer.parse(model.read_bytes())
            facts |= {"names": [port.name for port in interface.inputs], "tflite": interface}
            batch, written = self.data.batches(task)[0], self.data.output(task, "outputs.npz")
            is_raw = written and all(x.dtype.kind != "f" for x in _tensors.load(written).values())
            facts["is_dequantised"] = any(port.scale for port in interface.outputs) and not is_raw
            facts["is_by_row"] = all(port.shape[:1] == [1] for port in interface.inputs) and any(
                x.shape[:1] > (1,) for x in batch.values()
            )
            packages = task.spec.lock.packages
            own = (name for name in ("ai-edge-litert", "tflite-runtime") if name in packages)
            facts["module"] = next(own, "tensorflow.lite.python").replace("-", "_")
        return facts


def _options(task: StoredTask) -> dict[str, Any]:
    """A step's options, with the default of any that it did not have yet when it ran."""
    declared = steps.declaration((step_of(task) or "").replace("_", "-")).options
    return {name: option.default for name, option in declared.items()} | options_of(task)


def file_name(stage: str) -> str:
    """The name of a stage's script. The stage's own could hide a module that it imports."""
    return f"repro_{stage}.py"


@cache
def _templates() -> Environment:
    templates = Environment(
        loader=PackageLoader("matrix.repro", "templates/scripts"),
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters |= {"py": json.dumps, "words": shlex.split}
    return templates
