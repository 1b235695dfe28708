"""NVIDIA's GPUs on this node: which are ours, and how a plain process reaches their driver."""

import csv
import re
import shutil
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

from matrix import host
from matrix.errors import InfrastructureError
from matrix.executor import cuda_uuids
from matrix.formatting import clip

FIELDS = "index,uuid,name,memory.total,driver_version,compute_cap"
VISIBLE = "CUDA_VISIBLE_DEVICES"
TIMEOUT_SECONDS = 60
"""A GPU that has fallen off the bus can make whoever asks about it wait for ever."""
DRIVER_LIBRARY = re.compile(
    r"lib(cuda|cudadebugger|nvcuvid|nvoptix|dxcore|nvidia-[\w-]+|\w+_nvidia)\.so[.\d]*"
)


@dataclass(frozen=True, kw_only=True)
class Gpu:
    """A card as nvidia-smi lists it, or one MIG instance of a card."""

    index: str
    """nvidia-smi's, which follows the PCI bus. An instance's is its card's and then its own."""
    uuid: str
    model: str
    memory: int
    driver: str
    capability: str


class FoundGpus(NamedTuple):
    """The GPUs that stages may use, and why there are not more, if that is known."""

    gpus: list[Gpu]
    problem: str = ""


Cards = dict[Gpu, list[Gpu]]
"""Each card with what a stage can use of it: itself, or in MIG mode its instances."""


def find_gpus() -> FoundGpus:
    """The GPUs that nvidia-smi lists, and that CUDA_VISIBLE_DEVICES leaves to us if it is set."""
    if not (program := _program()):
        return FoundGpus([], "nvidia-smi is not on PATH")
    try:
        listed, problem = _list_cards(program)
        cards = _with_instances(program, listed) if listed else {}
    except InfrastructureError as error:
        return FoundGpus([], str(error).rstrip("."))
    gpus = [gpu for usable in cards.values() for gpu in usable]
    problems = [problem]
    problems += [f"GPU {c.index} is in MIG mode, with no instance" for c in cards if not cards[c]]
    if gpus and VISIBLE in host.VARIABLES:
        gpus, hidden = _visible(cards, is_complete=not problem)
        problems.append(hidden)
    return FoundGpus(gpus, "; ".join(filter(None, problems)))


def visible_names() -> list[str]:
    """The entries of CUDA_VISIBLE_DEVICES. As in CUDA, one that is invalid hides all after it."""
    names = (name.strip() for name in host.VARIABLES.get(VISIBLE, "").split(","))
    return list(takewhile(re.compile(r"[0-9]{1,9}|(GPU|MIG)-[\w/-]+").fullmatch, names))


def link_driver(folder: Path) -> Path:
    """Fill a folder with links to the parts of the driver that the user's search paths lead to.

    The paths themselves would bring a system's CUDA and much else, which no key covers.
    """
    folder.mkdir()
    searched = filter(None, re.split("[:;]", host.VARIABLES.get("LD_LIBRARY_PATH", "")))
    # A toolkit's stubs have the driver's names, but serve only the linker.
    places = (Path(place).absolute() for place in searched if Path(place).name != "stubs")
    files = [f for place in places for f in place.glob("lib*") if DRIVER_LIBRARY.fullmatch(f.name)]
    for file in [*files, *(Path(program).absolute() for program in filter(None, [_program()]))]:
        if file.exists() and not (folder / file.name).exists():
            (folder / file.name).symlink_to(file)
    return folder


def _program() -> str | None:
    return shutil.which("nvidia-smi", path=host.VARIABLES.get("PATH"))


def _query(program: str, fields: str) -> tuple[list[list[str]], str]:
    """The rows of an answer, and its error. One broken card does not hide the rows of the rest."""
    command = [program, f"--query-gpu={fields}", "--format=csv,noheader,nounits"]
    done = host.call(command, timeout=TIMEOUT_SECONDS)
    rows, said = [], []
    for line in done.stdout.splitlines():
        row = next(csv.reader([line], skipinitialspace=True))
        if len(row) == len(fields.split(",")) and row[0].isdigit() and row[1].startswith("GPU-"):
            rows.append(row)
        else:
            said.append(line)
    words = clip(" ".join(" ".join([*said, done.stderr]).split()), 300).rstrip(".")
    if done.returncode:
        return rows, f"nvidia-smi ended with code {done.returncode}" + f": {words}" * bool(words)
    return rows, f"nvidia-smi said: {words}" * bool(words)


def _list_cards(program: str) -> FoundGpus:
    rows, problem = _query(program, FIELDS)
    if not rows:  # Drivers before 510 refuse the question about compute capability.
        rows, problem = _query(program, FIELDS.removesuffix(",compute_cap"))
    cards = [
        Gpu(
            index=index,
            uuid=uuid,
            model=model,
            memory=int(megabytes) << 20 if megabytes.isdigit() else 0,
            driver=driver,
            capability="".join(filter(re.compile(r"\d+\.\d+").fullmatch, capability)),
        )
        for index, uuid, model, megabytes, driver, *capability in rows
    ]
    return FoundGpus(cards, problem or "nvidia-smi lists none" * (not cards))


def _with_instances(program: str, cards: Sequence[Gpu]) -> Cards:
    listing = host.call([program, "-L"], timeout=TIMEOUT_SECONDS).stdout
    parts = re.split(r"(?m)^GPU (\d+):", listing)
    sections = dict(zip(parts[1::2], parts[2::2], strict=True))
    modes, _ = _query(program, "index,uuid,mig.mode.current")
    divided = {uuid for _, uuid, mode in modes if mode == "Enabled"}
    return {
        card: list(_instances(card, sections.get(card.index, "")))
        or [card] * (card.uuid not in divided)
        for card in cards
    }


def _instances(card: Gpu, listing: str) -> Iterator[Gpu]:
    line = r"MIG +(\S*?(\d+)gb\S*) +Device +(\d+): \(UUID: (MIG-[^)]+)\)"
    for profile, gigabytes, number, uuid in re.findall(line, listing):
        index, model = f"{card.index}.{number}", f"{card.model} MIG {profile}"
        yield replace(card, index=index, uuid=uuid, model=model, memory=int(gigabytes) << 30)


def _visible(cards: Cards, *, is_complete: bool) -> FoundGpus:
    """Read CUDA_VISIBLE_DEVICES as CUDA does. Where only the driver knows how, it is asked."""
    setting, names = f'{VISIBLE} is "{host.VARIABLES[VISIBLE]}"', visible_names()
    gpus = [gpu for usable in cards.values() for gpu in usable]
    # CUDA counts the fastest card first. Only among equals does it follow the bus.
    by_bus = host.VARIABLES.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID"
    by_bus |= len({card.model for card in cards}) == 1
    by_bus &= is_complete and gpus == list(cards)
    # An instance's name from before driver 470 still works, but nvidia-smi no longer lists it.
    has_old_name = any("/" in name and not _named(name, cards) for name in names)
    if has_old_name or (any(map(str.isdigit, names)) and not by_bus):
        if (uuids := _ask_driver()) is None:
            remedy = "Give it UUIDs from `nvidia-smi -L`"
            return FoundGpus([], f"{setting}, and the driver did not say which that is. {remedy}")
        chosen = [gpu for gpu in gpus if gpu.uuid[len("GPU-") :] in uuids]
    else:
        named = takewhile(lambda found: len(found) == 1, (_named(name, cards) for name in names))
        chosen = list(dict.fromkeys(found[0] for found in named))
    return FoundGpus(chosen, f"{setting}, which hides {len(gpus)}" * (not chosen))


def _named(name: str, cards: Cards) -> list[Gpu]:
    """What an index or the start of a UUID fits. A card in MIG mode means its first instance."""
    if name.isdigit():
        return list(cards)[int(name) :][:1]
    if name.startswith("MIG-"):
        return [gpu for usable in cards.values() for gpu in usable if gpu.uuid.startswith(name)]
    return [gpu for card in cards if card.uuid.startswith(name) for gpu in cards[card][:1]]


def _ask_driver() -> list[str] | None:
    # In a process of its own, since a broken driver can crash whoever loads it.
    try:
        done = host.call([sys.executable, "-I", "-S", cuda_uuids.__file__], timeout=TIMEOUT_SECONDS)
    except InfrastructureError:
        return None
    return None if done.returncode else done.stdout.split()
