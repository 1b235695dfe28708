"""Time or memory by Python function: runs a profiler, and sums up what it has counted."""

import cProfile
import gc
import os
import re
import signal
import sys
import threading
import time
import zlib
from collections import defaultdict
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any, DefaultDict, Dict, List, Set, Tuple

from ..switches._switch import record
from .memory import MemoryProfile
from .names import CPU, HELD, PEAK, WAITING, WALL
from .patching import at_exit

WAITS = re.compile(r"'(acquire|poll)' of|posix\.(wait\w*|read)>|select\.select|_queue\.")
STANDARD_LIBRARY = str(Path(os.__file__).parent) + os.sep
OURS = str(Path(__file__).parents[1]) + os.sep
MOST_FUNCTIONS, MOST_FILES, MOST_HOPS = 400, 20, 200
Shares = Dict[Any, float]


class FunctionProfiler:
    """Profiles every thread of this process and of its forks, and records that at their exit."""

    def __init__(self, clock: str) -> None:
        self._clock = clock
        self._profiles: List[Any] = []

    def start(self) -> None:
        """Begin in this thread."""
        self._begin()
        # From 3.12 one profiler sees all threads, and a second is refused.
        if sys.version_info < (3, 12) and self._clock in (WALL, CPU):
            threading.setprofile(lambda *_: self._add_thread())
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._begin_in_fork)
        at_exit("Python", self._report)

    def _begin(self) -> None:
        for profile in self._profiles:
            profile.disable()
        self._pid, self._profiles = os.getpid(), []
        self._add_thread()

    def _begin_in_fork(self) -> None:
        """A pool of `multiprocessing` ends its workers with SIGTERM."""
        self._begin()
        if signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:
            signal.signal(signal.SIGTERM, self._terminate)

    def _terminate(self, number: int, _: Any) -> None:
        if self._profiles:  # Otherwise it is already reporting, on its way out.
            try:
                self._report()
            finally:
                signal.signal(number, signal.SIG_DFL)
                os.kill(os.getpid(), number)

    def _add_thread(self) -> None:
        profile: Any
        if self._clock in (HELD, PEAK):
            profile = MemoryProfile(is_peak=self._clock == PEAK)
        else:
            profile = (
                cProfile.Profile(time.process_time) if self._clock == CPU else cProfile.Profile()
            )
        self._profiles.append(profile)
        profile.enable()

    def _report(self) -> None:
        if self._pid != os.getpid():
            return
        profiles, self._profiles = self._profiles, []
        for profile in profiles:
            profile.disable()
        for profile in profiles:
            summary = summarise(profile.getstats())
            record("functions", once=False, **summary)


def summarise(entries: List[Any]) -> Dict[str, Any]:
    """Each function's own cost and a checksum of its code, and the cost of each kind of call.

    What built-ins and the standard library spend counts as their caller's own.
    """
    naming = FunctionNames()
    names = {e.code: naming.of(e.code) for e in entries if _is_named(e.code)}
    callers: DefaultDict[Any, List[Tuple[Any, Any]]] = defaultdict(list)
    for entry in entries:
        for call in entry.calls or ():
            callers[call.code].append((entry.code, call))
    own: DefaultDict[str, float] = defaultdict(float)
    spent: List[DefaultDict[Any, float]] = [defaultdict(float), defaultdict(float)]
    for entry in entries:
        if entry.code in names:
            own[names[entry.code]] += entry.inlinetime
            continue
        is_wait = isinstance(entry.code, str) and bool(WAITS.search(entry.code))
        for caller, call in callers[entry.code]:
            spent[is_wait][caller] += call.inlinetime
    for suffix, costs in zip(("", WAITING), spent):
        for code, cost in _handed_up(costs, callers, names, 1e-7).items():
            own[names[code] + suffix] += cost
    totals = {entry.code: abs(entry.totaltime) for entry in entries}
    kept = sorted(names, key=totals.__getitem__)[-MOST_FUNCTIONS:]
    largest = sorted(own, key=lambda name: abs(own[name]))[-MOST_FUNCTIONS:]
    # With the idle neighbours of the costliest, which the other side may call.
    files = {code.co_filename for code in kept if names[code] in largest[-MOST_FILES:]}
    checksums: DefaultDict[str, int] = defaultdict(int)
    for code in {*kept, *(c for c in naming.qualified if c.co_filename in files)}:
        checksums[naming.of(code)] += _checksum(code)
    return {
        "own": {name: round(own[name], 6) for name in largest},
        "imported": sorted(_imported(names, callers).intersection(largest)),
        "code": checksums,
        "calls": [
            [names[caller], names[code], part * call.callcount, round(part * call.totaltime, 6)]
            for code in kept
            for direct, call in callers[code] * (code.co_name != "<module>")
            for caller, part in _handed_up({direct: 1}, callers, names, 0.01).items()
            if caller is not code
        ],
    }


def _handed_up(
    costs: Shares, callers: Dict[Any, Any], names: Dict[Any, str], least: float
) -> Shares:
    """Pass each cost up to named functions, split among callers by what their calls took."""
    arrived: DefaultDict[Any, float] = defaultdict(float)
    for _ in range(MOST_HOPS):
        moving: DefaultDict[Any, float] = defaultdict(float)
        for code, cost in costs.items():
            if code in names:
                arrived[code] += cost
            elif abs(cost) > least:
                weights = [
                    (c, abs(call.totaltime) + 1e-9) for c, call in callers[code] if c is not code
                ]
                whole = sum(weight for _, weight in weights)
                for caller, weight in weights:
                    moving[caller] += cost * weight / whole
        costs = moving
    return arrived


def _imported(names: Dict[Any, str], callers: Dict[Any, Any]) -> Set[str]:
    """The functions that ran only while a module was being imported."""
    callees: DefaultDict[Any, List[Any]] = defaultdict(list)
    for code, calls in list(callers.items()):
        for caller, _ in calls:
            callees[caller].append(code)
    reached = [code for code in callees if not callers[code]]
    reached += [code for code in names if code.co_filename in ("<string>", *sys.argv[:1])]
    seen = set(reached)
    for code in reached:
        for callee in callees[code]:
            if callee not in seen and getattr(callee, "co_name", "") != "<module>":
                seen.add(callee)
                reached.append(callee)
    return set(names.values()) - {names[code] for code in seen if code in names}


def _is_named(code: Any) -> bool:
    """Whether it is a function of a package or of the user's, and more than a comprehension."""
    if isinstance(code, str) or re.fullmatch(r"<(\w+comp|genexpr)>", code.co_name):
        return False
    file = code.co_filename
    is_standard = file.startswith(STANDARD_LIBRARY) and "-packages" + os.sep not in file
    return not (is_standard or file.startswith(("<frozen", OURS)))


class FunctionNames:
    """Gives code the same name in every Python: `module.function`, or `module.Class.method`."""

    def __init__(self) -> None:
        self._modules: Dict[str, str] = {}
        # Without `getattr` and `isinstance`, which would wake lazy modules and proxies.
        for name, module in list(sys.modules.items()):
            if issubclass(type(module), ModuleType):
                facts = object.__getattribute__(module, "__dict__")
                if not name.endswith("main__") and isinstance(facts.get("__file__"), str):
                    self._modules[facts["__file__"]] = str(facts.get("__name__", name))
        functions = (each for each in gc.get_objects() if type(each) is FunctionType)
        self.qualified = {function.__code__: function.__qualname__ for function in functions}
        """The name of each function that is alive."""

    def of(self, code: CodeType) -> str:
        """A script's module is the name of its file."""
        file, name = code.co_filename, self.qualified.get(code, "")
        module = "__main__" if file == "<string>" else self._modules.get(file, Path(file).stem)
        is_method = name.endswith("." + code.co_name) and "<locals>" not in name
        return f"{module}.{name if is_method else code.co_name}"


def _checksum(code: CodeType) -> int:
    """Equal for one source in one Python, wherever in its file it stands."""
    constants = [
        _checksum(c)
        if isinstance(c, CodeType)
        else sorted(map(repr, c))
        if isinstance(c, frozenset)
        else c
        for c in code.co_consts
    ]
    return zlib.crc32(code.co_code + ascii((constants, code.co_names)).encode())
