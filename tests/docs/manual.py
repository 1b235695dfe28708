"""The fenced blocks of the README and the docs. A block's label says how it is tested.

    sh         Really run by the slow tests: each block in order, in a folder of `examples.py`.
    sh walk    The guide's walk-through, run in order in one folder: by default against stand-ins
               on a loopback index, and by the slow tests against the real releases.
    sh story   The README's five questions, and the pages that go on from them: run in order in one
               folder by the slow tests, on real releases.
    sh trouble Run in order against the made-up package of `test_troubleshooting.py`.
    text       What the `sh` block before it prints to stdout: see `following.py`.
    text error A message on stderr, which a test of its own provokes and looks up.
    sh demo    Run on the demo's database.
    text demo  What `matrix results` prints of the demo's database.
    toml       Loaded as a job.
    sql        Run on the demo's database, and its answer is checked.
    python     Run on the demo's database. If it starts with `# NAME.py` it is that example file.

Besides, the real command line parses every `matrix` line, and loads the job that it gives. The only
lines that are never run are those of `NOT_RUN`.
"""

import re
import shlex
from dataclasses import dataclass
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
SHELL = ("sh", "sh walk", "sh story", "sh trouble", "sh demo")
LABELS = {*SHELL, "text", "text error", "text demo", "toml", "sql", "python"}
NOT_RUN = {
    r"^make ": "the tests run under make. That the target exists is checked",
    r"^pip install \.": "tests/cli installs the wheel, into an environment of its own",
    r"^matrix cluster |--address ": "it needs other machines. tests/executor makes some",
    r"^matrix merge ": "it needs a second database. tests/db has some",
    r"^matrix gc ": "it would empty the cache that the tests share. tests/cache has its own",
    r"example\.com": "the host is made up. tests/bisection bisects a local repository",
}
PAGES = {
    str(path.relative_to(ROOT)): path.read_text()
    for path in (ROOT / "README.md", ROOT / "results/README.md", *sorted(ROOT.glob("docs/*.md")))
}
TOKENS = {page: MarkdownIt().enable("table").parse(text) for page, text in PAGES.items()}


@dataclass(frozen=True)
class Line:
    text: str
    words: tuple[str, ...]
    redirected_to: str | None

    @classmethod
    def of(cls, text):
        words = tuple(shlex.split(text, comments=True))
        if words[-2:-1] == (">",):
            return cls(shlex.join(words[:-2]), words[:-2], words[-1])
        return cls(shlex.join(words), words, None)

    @property
    def is_run(self):
        return not any(re.search(pattern, self.text) for pattern in NOT_RUN)

    def __str__(self):
        return self.text


@dataclass(frozen=True)
class Block:
    page: str
    number: int
    label: str
    text: str

    @property
    def lines(self):
        return [Line.of(line) for line in self.text.replace("\\\n", " ").splitlines()]

    @property
    def file_name(self):
        return (named := re.match(r"# (\w+\.py)\n", self.text)) and named[1]

    @property
    def output(self):
        """The block that shows what this one prints, if there is one."""
        after = BLOCKS[BLOCKS.index(self) + 1 :][:1]
        return next((b for b in after if (b.page, b.label) == (self.page, "text")), None)

    def __str__(self):
        return f"{self.page}:{self.number}"


BLOCKS = [
    Block(page, token.map[0] + 1, token.info, token.content)
    for page, tokens in TOKENS.items()
    for token in tokens
    if token.type in ("fence", "code_block")
]


def blocks(*labels):
    return [block for block in BLOCKS if block.label in labels]


def lines(*labels):
    return [line for block in blocks(*labels or SHELL) for line in block.lines]


def inline(page, *kinds):
    """The page's links, images or spans of code."""
    return [part for token in TOKENS[page] for part in token.children or () if part.type in kinds]
