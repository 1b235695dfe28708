"""matrix itself in a bundle: its own wheel, and the versions of all that it depends on."""

import hashlib
import io
import zipfile
from base64 import urlsafe_b64encode
from importlib.metadata import distribution
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from matrix import host

NAME = "matrix-bisect"
REQUIREMENTS = "matrix.txt"
WHEEL = "Wheel-Version: 1.0\nGenerator: matrix\nRoot-Is-Purelib: true\nTag: py3-none-any\n"


def dependencies() -> dict[str, str]:
    """The installed version of each package that matrix needs. Nodes of a cluster must agree."""
    found: dict[str, str] = {}
    seen, waiting = set[tuple[str, str]](), [(NAME, "")]
    while waiting:
        name, extra = waiting.pop()
        for wanted in map(Requirement, distribution(name).requires or ()):
            if not wanted.marker or wanted.marker.evaluate({"extra": extra}):
                needed = str(canonicalize_name(wanted.name))
                found[needed] = distribution(needed).version
                waiting += (new := {(needed, extra) for extra in ("", *wanted.extras)} - seen)
                seen |= new
    return dict(sorted(found.items()))


def own_wheel() -> tuple[str, bytes]:
    """The name and bytes of a wheel of the code that is running, which no index need have."""
    installed, package = distribution(NAME), Path(host.__file__).parent
    stem = f"{NAME.replace('-', '_')}-{installed.version}"
    folders = {"matrix": package} | {
        f"matrix/shipped/{n}": host.shipped(n) for n in ("images", "jobs")
    }
    files = {
        f"{top}/{path.relative_to(folder)}": path.read_bytes()
        for top, folder in folders.items()
        for path in sorted(folder.rglob("*"))
        if path.is_file() and "__pycache__" not in path.parts
    }
    for name in ("METADATA", "entry_points.txt", "licenses/LICENSE"):
        files[f"{stem}.dist-info/{name}"] = (installed.read_text(name) or "").encode()
    files[f"{stem}.dist-info/WHEEL"] = WHEEL.encode()
    rows = [f"{name},sha256={_encoded_hash(data)},{len(data)}\n" for name, data in files.items()]
    record = f"{stem}.dist-info/RECORD"
    files[record] = "".join([*rows, f"{record},,\n"]).encode()
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as wheel:
        for name, data in files.items():
            # With no time in it, the same code gives the same file.
            wheel.writestr(member := zipfile.ZipInfo(name), data, zipfile.ZIP_DEFLATED)
            member.external_attr = 0o100644 << 16
    return f"{stem}-py3-none-any.whl", buffer.getvalue()


def _encoded_hash(data: bytes) -> str:
    return urlsafe_b64encode(hashlib.sha256(data).digest()).decode().rstrip("=")
