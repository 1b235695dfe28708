"""The files that the manual's commands take for granted."""

import shutil
from pathlib import Path

from tests.docs.manual import ROOT, blocks

FILES = {
    "works.txt": "numpy==1.26.3\nonnxruntime==1.15.1\n",
    "broken.txt": "numpy==1.26.4\nonnxruntime==1.16.0\n",
    "works.yml": "dependencies: [python=3.11, numpy=1.26.4, libopenblas=0.3.28]\n",
    "broken.yml": "dependencies: [python=3.11, numpy=1.26.4, libopenblas=0.3.21]\n",
    "audit.py": "",
    "pyproject.toml": """
        [project]
        name = "mine"
        version = "1.0"
        dependencies = ["numpy"]
        optional-dependencies.test = ["pytest"]

        [tool.setuptools]
        py-modules = []
    """,
    # NumPy 2.0.0, of 16 June 2024, dropped this name.
    "test_mine.py": "import numpy\n\n\ndef test_float():\n    assert numpy.float_(1)\n",
} | {block.file_name: block.text for block in blocks("python") if block.file_name}

MODELS = {
    "model.keras": ("keras", ROOT / "jobs/models/cnn.py", ["tensorflow-cpu==2.17.1"]),
    "model.onnx": ("onnx", ROOT / "jobs/models/nasnet_cell.py", ["onnx==1.17.0"]),
    "pool.onnx": ("onnx", "../pool.py", ["onnx==1.16.1", "onnxruntime==1.18.1"]),
}
"""The step that makes each, from which Python file, and with what."""


def write_files(folder, *names):
    for name in names or FILES:
        (folder / name).write_text(FILES[name])


def make_model(real, name, folder):
    """Have matrix itself make a real model, apart from the database that the manual will read."""
    step, builder, pins = MODELS[name]
    job = real.write(
        "maker/job.toml",
        f"""
        python = "3.11"

        [[stages]]
        name = "make"
        uses = "{step}"
        packages = {pins}
        with.model = "{builder}"
        """,
    )
    db = job.with_name("maker.db")
    (cell,) = real("run", job, "--db", db).cells
    real.plain("export", "--cell", cell["id"], "--output", job.with_name("made"), "--db", db)
    made = job.with_name("made") / "make" / f"model{Path(name).suffix}"
    shutil.move(made, folder / name)
    shutil.rmtree(job.parent)
