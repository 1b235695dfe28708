"""The files that the manual's commands take for granted."""

import shutil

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
    "model.keras": ("keras", "cnn.py", "tensorflow-cpu==2.17.1"),
    "model.onnx": ("onnx", "nasnet_cell.py", "onnx==1.17.0"),
}
"""The step that makes each, from which of the shipped models, and with what."""


def write_files(folder):
    for name, text in FILES.items():
        (folder / name).write_text(text)


def make_model(real, name, folder):
    """Have matrix itself make a real model, apart from the database that the manual will read."""
    step, builder, pin = MODELS[name]
    job = real.write(
        "maker/job.toml",
        f"""
        python = "3.11"

        [[stages]]
        name = "make"
        uses = "{step}"
        packages = ["{pin}"]
        with.model = "{ROOT / "jobs/models" / builder}"
        """,
    )
    db = job.with_name("maker.db")
    (cell,) = real("run", job, "--db", db).cells
    real.plain("export", "--cell", cell["id"], "--output", job.with_name("made"), "--db", db)
    shutil.move(job.with_name("made") / "make" / name, folder)
    shutil.rmtree(job.parent)
