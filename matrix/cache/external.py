"""The weights that an ONNX model keeps in other files. Neither driver nor worker can ask onnx."""

import mmap
import os
import re
import shutil
from pathlib import Path


def data_of(model: Path) -> list[str]:
    """The files beside it that it names."""
    if model.suffix != ".onnx" or not model.stat().st_size:
        return []
    with model.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        entries = re.finditer(rb"\x0a\x08location\x12([\x01-\x7f])", data)
        names = {os.fsdecode(data[entry.end() : entry.end() + entry[1][0]]) for entry in entries}
    inside = (name for name in names if not name.startswith("/") and ".." not in Path(name).parts)
    return sorted(name for name in inside if (model.parent / name).is_file())


def unlink_data(folder: Path) -> None:
    """Put a copy in place of each hard link to a model's data, which new onnx releases refuse.

    They would otherwise be blamed for what is only our way of handing files over.
    """
    files = [path for path in folder.rglob("*") if path.is_file() and not path.is_symlink()]
    linked = {p for p in files if p.stat().st_nlink > 1 and p.suffix not in (".onnx", ".npz")}
    named = (model.parent / name for model in files if linked for name in data_of(model))
    for path in linked.intersection(named):
        mode = path.parent.stat().st_mode
        path.parent.chmod(0o700)
        Path(shutil.copy(path, f"{path}.copy")).replace(path)
        path.parent.chmod(mode)
