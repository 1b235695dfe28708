"""Writes the models that a script runs, with their inputs, among the stage's outputs."""

import hashlib
import json
import os
import shutil
import zlib
from contextlib import suppress
from pathlib import Path
from typing import Any, Dict, List, Mapping, Optional

from .._onnx_wire import OnnxGraph, external_files
from ..switches._switch import record
from .names import SETTINGS

MOST_BATCHES, MOST_BYTES = 200, 256 << 20
"""Past either, a model's newest inputs replace the last that were kept."""
_outputs = Path(os.environ.get("MATRIX_METRICS", "")).parent / "out"


class CapturedModel:
    """One model with the settings of its session. Nothing is written until it is run."""

    def __init__(
        self, tool: str, model: bytes, beside: Optional[Path], settings: Dict[str, Any]
    ) -> None:
        """`beside` is the folder of its external data."""
        self.inputs = OnnxGraph(model).inputs
        self._tool, self._model, self._beside = tool, model, beside
        self._settings = json.dumps(settings, default=str)
        self._checksums: List[int] = []
        self._bytes = 0
        self._folder: Optional[Path] = None

    def add(self, feed: Mapping[str, Any]) -> None:
        """Keep the inputs of one run, unless an earlier one had the same."""
        import numpy as np

        from .._tensors import as_array

        arrays = {name: as_array(value) for name, value in feed.items()}
        checksum = zlib.crc32(b"".join(array.tobytes() for array in arrays.values()))
        if checksum in self._checksums:
            return
        if len(self._checksums) >= MOST_BATCHES or self._bytes > MOST_BYTES:
            self._checksums.pop()
        self._checksums.append(checksum)
        self._bytes += sum(array.nbytes for array in arrays.values())
        folder = self._folder = self._folder or self._write()
        number = len(self._checksums)
        name = f"inputs.{number}.npz" if number > 1 else "inputs.npz"
        # In order and without names, since `savez` takes those as keywords.
        known = [arrays[name] for name in self.inputs]
        np.savez(str(folder / name), *known)

    def _write(self) -> Path:
        folder = _new_folder()
        (folder / "model.onnx").write_bytes(self._model)
        (folder / SETTINGS).write_text(self._settings)
        for name in external_files(self._model):
            source = (self._beside or Path()) / name
            if not (Path(name).is_absolute() or ".." in Path(name).parts) and source.is_file():
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(str(source), str(folder / name))
        digest = hashlib.sha256(self._model).hexdigest()
        record("captured", tool=self._tool, folder=folder.name, model=digest)
        return folder


def _new_folder() -> Path:
    """Numbered in the order of first runs, by whichever process."""
    number = 0
    while True:
        number += 1
        with suppress(FileExistsError):
            (_outputs / f"captured-{number}").mkdir()
            return _outputs / f"captured-{number}"
