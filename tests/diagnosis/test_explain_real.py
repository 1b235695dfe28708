"""`matrix explain` on faults of real releases, and on real runtimes with a planted difference."""

from pathlib import Path

import pytest

FLAGS = ("--python", "3.11", "--sandbox", "process")
CHAINS = (Path(__file__).with_name("models") / "long_chain.py").read_text()
BUILD = "\ndef build():\n    return chain({})\n"
JOB = """
python = "3.11"
axes.onnxruntime = ["{}", "{}"]
stages = [
    {{ name = "model", uses = "onnx", with = {{ model = "model.py" }} }},
    {{ name = "infer", uses = "onnxruntime" }},
]
"""
SCRIPT = """
import numpy as np, onnx, onnxruntime
import long_chain

feed = {"t0": np.random.uniform(1, 2, long_chain.SHAPE).astype(np.float32)}
for middle in (long_chain.POOL, []):
    model = long_chain.chain(middle, named=False)
    apart = {"size_threshold": 0, "location": f"weights-{len(middle)}"}
    onnx.save(model, "m.onnx", save_as_external_data=True, **apart)
    (got,) = onnxruntime.InferenceSession("m.onnx").run(None, feed)
    if middle:
        has_padding = abs(got[:, :, -1].mean() - got[:, :, :-1].mean()) > 1
assert has_padding
"""
TIMED_SCRIPT = """
import numpy as np, onnxruntime, long_chain

def main():
    model = long_chain.chain(long_chain.MAX, named=False).SerializeToString()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model, options)
    for _ in range(300):
        session.run(None, {"t0": np.ones(long_chain.SHAPE, np.float32)})

main()
"""
TVM = """
import numpy as np, onnx.parser, tvm
from tvm import relax
from tvm.relax.frontend.onnx import from_onnx

model = onnx.parser.parse_model('''
    <ir_version: 8, opset_import: ["" : 18]>
    pool (float[1, 1, 4, 4] x) => (float[1, 1, 4, 4] y) {
        turned = Neg (x)
        pooled = LpPool <p = 3, kernel_shape = [3, 3], pads = [1, 1, 1, 1]> (turned)
        y = Add (pooled, x)
    }
''')
machine = relax.VirtualMachine(tvm.compile(from_onnx(model), target="llvm"), tvm.cpu())
y = machine["main"](tvm.runtime.tensor(np.ones((1, 1, 4, 4), np.float32))).numpy()
assert not np.isnan(y).any()
"""
SIZED = """
import os, onnx.parser

def build():
    n = os.environ["SIZE"]
    return onnx.parser.parse_model(f'''
        <ir_version: 8, opset_import: ["" : 17]>
        square (float[{n}, {n}] x) => (float[1, 1] y) {{
            a = MatMul (x, x)  b = Softmax (a)  c = ReduceSum (b)  y = Tanh (c)
        }}
    ''')
"""
SIZED_JOB = """
python = "3.11"
axes.size.values = ["64", "512"]

[[stages]]
name = "model"
uses = "onnx"
with.model = "model.py"
env.SIZE = "{size}"
"""
RUNTIMES = {
    "tvm": '[[stages]]\nname = "infer"\nuses = "tvm"\npackages = ["apache-tvm==0.27.0"]',
    "iree": '[[stages]]\nname = "make"\nuses = "iree"\n[[stages]]\nname = "run"\nuses = "iree-run"',
}


@pytest.fixture
def chains(real):
    real.write("long_chain.py", CHAINS)
    return real


def suspects(real, *arguments):
    found = real("explain", *arguments)
    assert found.code == 0, found.stderr
    return found, found.suspects[0]


def timed_cell(real, *arguments):
    (comparison,) = real("compare", *FLAGS, "--budget", "5s", *arguments).comparisons
    return comparison["cell"]


@pytest.mark.slow
def test_a_pool_is_named_in_the_first_of_two_models_of_a_script_with_random_inputs(chains):
    chains.write("check.py", SCRIPT)
    axis = ("--axis", "onnxruntime=1.20.1,1.21.0", "--with", "onnx==1.16.1")
    assert chains("run", *FLAGS, *axis, "--", "python", "check.py").findings
    found, first = suspects(chains, 1)
    assert (first["kind"], first["operator"], first["index"]) == ("node", "AveragePool", 120)
    assert first["before"] < 1e-6 and first["after"] == pytest.approx(0.5)
    assert (len(found.suspects), found.notes) == (1, [])
    assert chains("explain", 1).executed == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("middle", "releases", "nodes"),
    [
        ("POOL", ("1.20.1", "1.21.0"), ["averagepool_120"]),
        ("PAD", ("1.18.1", "1.19.0"), ["pad_120", "averagepool_121"]),
    ],
)
def test_a_wrong_node_of_a_model_is_named_even_if_exposure_hides_it(
    chains, middle, releases, nodes
):
    chains.write("model.py", CHAINS + BUILD.format(middle))
    chains.write("job.toml", JOB.format(*releases))
    swept = chains("run", *FLAGS, "job.toml")
    found, first = suspects(chains, 1)
    assert (first["name"], first["nodes"]) == (nodes[-1], nodes)
    assert ("cut instead" in " ".join(found.notes)) == (middle == "PAD")

    alone, first = suspects(chains, "--cell", swept.cell(onnxruntime=releases[1])["id"])
    assert first["nodes"] == nodes
    assert ("optimisation off" if middle == "PAD" else "evaluator") in alone.sides[0]


@pytest.mark.slow
def test_a_slow_max_among_200_nodes_is_named_in_a_model_and_in_a_script(chains):
    chains.write("model.py", CHAINS + BUILD.format("MAX"))
    chains.write("job.toml", JOB.format("1.19.2", "1.32.0"))
    assert chains("run", *FLAGS, "job.toml", "--metric", "latency_ms").findings
    _, first = suspects(chains, 1)
    assert (first["kind"], first["name"], first["nodes"]) == ("operator", "Max", ["max_122"])

    chains.write("work.py", TIMED_SCRIPT)
    axis = ("--axis", "onnxruntime=1.32.0,1.19.2", "--with", "onnx==1.16.1")
    _, first = suspects(chains, "--cell", timed_cell(chains, *axis, "--", "python", "work.py"))
    assert (first["name"], first["indexes"]) == ("Max", [122]) and first["after"] > first["before"]


@pytest.mark.slow
def test_a_node_with_nan_is_named_in_a_script_for_tvm(real):
    real.write("check.py", TVM)
    packages = ("--with", "apache-tvm==0.25.0.post1", "--with", "onnx")
    (cell,) = real("run", *FLAGS, *packages, "--", "python", "check.py").swept
    _, first = suspects(real, "--cell", cell["id"])
    assert (first["operator"], first["index"]) == ("LpPool", 1) and "NaN" in first["problem"]


@pytest.mark.slow
@pytest.mark.parametrize("runtime", RUNTIMES)
def test_a_kernel_that_grows_with_the_input_is_named(real, runtime):
    real.write("model.py", SIZED)
    real.write("job.toml", SIZED_JOB + RUNTIMES[runtime])
    _, first = suspects(real, "--cell", timed_cell(real, "job.toml"))
    assert first["kind"] == "operator" and first["name"] in ("matmul", "softmax")
    assert first["after"] > 10 * first["before"]


TWO_WAYS = """
import sys, numpy as np, onnx.parser, onnxruntime

alpha, start = {"good": (0.1, -1), "model": (0.3, -1), "inputs": (0.1, -3)}[sys.argv[1]]
model = onnx.parser.parse_model(f'''
    <ir_version: 8, opset_import: ["" : 17]>
    g (float[1] x) => (float[1] y) {{ b = LeakyRelu <alpha = {alpha}> (x)  y = Neg (b) }}
''')
(y,) = onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"x": np.float32([start])})
assert np.allclose(y, 0.1)
"""


@pytest.mark.slow
def test_a_node_is_named_if_the_sides_make_other_models_but_not_for_other_inputs(real):
    real.write("check.py", TWO_WAYS)
    given = ("--with", "onnxruntime==1.21.0", "--with", "onnx==1.16.1")
    command = ("--param", "way=model,good,inputs", "--", "python", "check.py", "{way}")
    findings = real("run", *FLAGS, *given, *command).findings
    ids = {f["after"] if f["before"] == "good" else f["before"]: f["id"] for f in findings}
    assert suspects(real, ids["model"])[1]["operator"] == "LeakyRelu"
    none = real("explain", ids["inputs"])
    assert none.code == 1 and "other inputs" in none.reason
