"""A bisection as people script it: a virtual environment and pip for each probe, and no repeats."""

import subprocess
import sys
import tempfile

releases = sys.argv[1:]


def passes(release):
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        # Pinned by hand, as its user would have to: today's NumPy breaks all of these releases.
        wanted = ["onnxruntime==" + release, "onnx==1.12.0", "numpy<2"]
        subprocess.run([folder + "/bin/pip", "install", "--quiet", *wanted], check=True)
        return subprocess.run([folder + "/bin/python", "providers.py"]).returncode == 0


good, bad = 0, len(releases) - 1
assert passes(releases[good]) and not passes(releases[bad])
while bad - good > 1:
    middle = (good + bad) // 2
    good, bad = (middle, bad) if passes(releases[middle]) else (good, middle)
print(releases[good], releases[bad])
