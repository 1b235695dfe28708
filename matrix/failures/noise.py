"""Remove from an error whatever differs between two occurrences of the same fault.

A whole number is kept unless the words around it show it to be noise: an error code, a
dimension, an opset or a key tells faults apart. Any other number is a measurement or a version.
"""

import re
from collections.abc import Callable

NUMBER = "<n>"
TEMPORARY = "<tmp>"

_FLOAT = r"(?:\d++\.\d++(?:e[-+]?\d++)?|\d++\.?e[-+]\d++)"
_SOURCE = r"\.(?:py[xi]?|c|cc|cpp|cxx|cuh?|h|hpp|inc|rs|go|mlir|ll|td|sh)"
_CLOCK = r"\d\d[:-]\d\d[:-]\d\d(?:[.,]\d++)?"
_UNIT = r"(?:[kKMGT]i?B|B|bytes?|[nuµm]?s|secs?|(?:milli)?seconds?|min|minutes?)"

# Names in a program's source, and codes, are never generated, whatever they look like.
_VERBATIM = re.compile(
    r"""(
    (?:attribute|import\ name|module\ named|keyword\ argument|NameError:\ name)\ '[\w.]++'
    | undefined\ (?:symbol:|reference\ to)\ [`']?\w++
    | \b(?:code|status|errno|error)[:=]?\ ?(?:0x[0-9a-f]{1,8}|-?\d++)\b(?![.:-]\d|\ of\ |/)
    | \b(?:x86|sm|compute|opset|utf)_\d++
    )""",
    re.VERBOSE | re.IGNORECASE,
)


def _file_name(path: re.Match[str]) -> str:
    *folders, name = path[0].rstrip("/").split("/")
    stem, dot, extension = name.partition(".")
    # Python puts eight random characters after a temporary name's prefix.
    if folders and folders[-1] in ("tmp", "temp") and len(stem) >= 8:
        return TEMPORARY + dot + extension
    return name


def _relative_file_name(path: re.Match[str]) -> str:
    """Without a source file's extension it may be a node's name, such as `model/dense/MatMul`."""
    return _file_name(path) if re.search(_SOURCE + r"\.?$", path[0]) else path[0]


def _array(brackets: re.Match[str]) -> str:
    return f"[{NUMBER}]" if "." in brackets[0] else brackets[0]


_Replacement = str | Callable[[re.Match[str]], str]


def _rules(*rules: tuple[str, _Replacement]) -> list[tuple[re.Pattern[str], _Replacement]]:
    return [(re.compile(pattern), replacement) for pattern, replacement in rules]


# Each pattern starts at a boundary and never gives characters back, so each pass is linear.
_DECORATION = _rules(
    (r"\s++", " "),
    (r"\.? (?:Did you (?:mean|forget)|Perhaps you forgot)\b.*", ""),
    (r"^(ImportError: cannot import name \S++ from \S++) \(.*", r"\1"),
    # ONNX Runtime quotes the C++ function, whose parameters change from release to release.
    (r"(\.(?:cc|h):\d++ [^()]{1,200}+)\((?:[^()]{0,600}+(?:\([^()]{0,200}+\))?){1,4}+\)", r"\1()"),
    (r"\b[IWEF]\d{4} [\d:.]++ ++\d++ ", ""),
    (rf"\[?\b\d{{4}}[-/]\d\d[-/]\d\d(?:[T _]{_CLOCK})?(?:Z|\+[\d:]++)?\]?:?", ""),
    (
        r"\b(?:Mon|Tue|Wed|Thu|Fri|Sat|Sun),? (?:\w{3} \d\d?|\d\d \w{3} \d{4}) [\d:]{8}(?: \d{4})?",
        "",
    ),
    (r"\[?\b\d\d?:\d\d:\d\d(?:[.,]\d++)?\b(?<![a-z]:\d\d:\d\d)\]?", ""),
    (r"(?<![\w.+~@/>)\]-])(?<!\w:(?=//))(?:~|\.\.?)?/[\w.+~@-][\w.+~@=/-]*+(?<!//)", _file_name),
    (r"(?<![\w.+/-])[\w.+-]++/[\w.+/-]++", _relative_file_name),
    (r"\.(?:cpython-\w++-[\w-]++|abi3)(?=\.so)", ""),
)
_VALUES = _rules(
    # Where in the source.
    (rf"({_SOURCE}\"?|<\w{{1,12}}>)(?:(?::\d++)++|\(\d++(?:,\d++)?\))", r"\1"),
    (r"(?i)\b(line|lineno|column|col|char|offset|position)[ :=]++\d++", rf"\1 {NUMBER}"),
    # Generated names.
    (r"\b(python|cpython-|cp)[23]\.?\d++", r"\1"),
    (r"(?i)(?<![0-9a-z])[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}", "<id>"),
    (r"\b(?:tmp\.\w{10}|tmp[a-z0-9_]{8}|cc\w{6}(?=\.[os]\b))", TEMPORARY),
    (r"(?<=__autograph_generated_file)\w++", ""),
    (r"\b0x[0-9a-fA-F]{5,}+|(?:(?<=\+)|(?<=at )|(?<=address ))0x[0-9a-fA-F]++", "<address>"),
    (r"(?<![0-9A-Za-z.])(?=\d*+[a-f])[0-9a-f]{7,}+(?![0-9A-Za-z])", "<id>"),
    (r"(?<=[a-z\d])(?:__?\d++)++(?![A-Za-z\d]|\.\d)", ""),
    (r"(?<![\w%])(%[a-z]*+|Thread-|Process-|[wW]orker-|gw)\d++", rf"\1{NUMBER}"),
    # Which process, and where it listened.
    (
        r"(?i)\b(pid|tid|process|thread|worker|job|task|request|port|fd|id)[ :=#]++\d++",
        rf"\1 {NUMBER}",
    ),
    (r"==\d++==|(?<=\w)\[\d++\](?=:)|^\[\d++\]", ""),
    (r"\b(?:localhost|\d{1,3}(?:\.\d{1,3}){3})(?::|', )\d++", "<host>"),
    # Versions and measurements.
    (r"(?<![\w.])v?\d++(?:\.\d++){2,}+(?:[.+-]?(?:a|b|rc|dev|post|cpu|cu)\d*+\b)*+", NUMBER),
    (r"\b(?:np|numpy)\.(?:float|int)\d++\(([-+.\de]++)\)", r"\1"),
    (r"\[(?:[-+\d.,e ]|nan|inf)++\]", _array),
    (rf"(?<![\w.])-?(?:\d++[hm]){{0,2}}(?:{_FLOAT}|\d++) ?{_UNIT}\b", "<amount>"),
    (rf"(?<![\w.])-?(?:{_FLOAT}(?:(?:\.dev|\.post|rc|a|b)\d++)?|\d++(?=%))", NUMBER),
    (r"(?<=\bby )(?:inf|nan|\d++)\b(?! zero)", NUMBER),
    # How far it had come, and how many.
    (r"\b\d++(?: of | out of | ?/ ?)\d++\b", f"{NUMBER} of {NUMBER}"),
    (
        r"(?i)\b(attempt|try|retry|iteration|iter|step|epoch|trial|run|seed)[ :=#]++\d++",
        rf"\1 {NUMBER}",
    ),
    (
        r"\b\d++ (attempt|trie|retrie|iteration|step|epoch|time|error|warning|mismatche)s\b",
        rf"{NUMBER} \1s",
    ),
    (r"\b\d++(?= \w++ (?:differ|are NaN|are wrong|mismatch))", NUMBER),
    # A number this long is a time, an object's identity, or a hash that happens to have no letter.
    (r"(?<![0-9A-Za-z.])\d{7,}+(?![0-9A-Za-z])", "<id>"),
)


def without_noise(text: str) -> str:
    """One line that is the same wherever and whenever this error was printed."""
    parts = _VERBATIM.split(_apply(_DECORATION, text.strip()))
    parts[::2] = [_apply(_VALUES, part) for part in parts[::2]]
    return " ".join("".join(parts).split()).rstrip(".")


def _apply(rules: list[tuple[re.Pattern[str], _Replacement]], text: str) -> str:
    for pattern, replacement in rules:
        text = pattern.sub(replacement, text)
    return text
