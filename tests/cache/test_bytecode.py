import subprocess
import sys
from base64 import urlsafe_b64encode
from hashlib import sha256

from matrix.envs.environments import BYTECODE


def test_equal_sources_share_bytecode_and_a_wrong_record_changes_no_program(tmp_path):
    recorded = urlsafe_b64encode(sha256(b"print(1)").digest()).decode().rstrip("=")

    def build(name, source):
        packages = tmp_path / name / "lib/python3/site-packages"
        (packages / "lib-1.dist-info").mkdir(parents=True)
        (packages / "lib-1.dist-info/RECORD").write_text(f"lib.py,sha256={recorded},8\n")
        (packages / "lib.py").write_text(source)
        subprocess.run([sys.executable, "-I", BYTECODE, tmp_path / name, tmp_path], check=True)
        said = subprocess.check_output([sys.executable, "-Bc", "import lib"], cwd=packages)
        return int(said), next(packages.glob("__pycache__/lib.*")).stat().st_ino

    liar, honest = build("liar", "print(2)"), build("honest", "print(1)")
    assert (liar[0], honest[0], build("later liar", "print(3)")[0]) == (2, 1, 3)
    assert liar[1] != honest[1] == build("twin", "print(1)")[1]
