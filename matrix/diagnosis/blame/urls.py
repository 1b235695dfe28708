"""The URL of a package's repository, from the user or from its metadata; and links into it."""

import re
from collections.abc import Iterable
from email.message import Message
from pathlib import Path
from urllib.parse import urlsplit

from matrix import host
from matrix.errors import InputError

SCHEMES = ("https", "http", "ssh", "git", "file")
SCP = re.compile(r"(\w[\w.-]*@\w[\w.-]*):(?!//)/?(.+)")
PLAIN = re.compile(r"(https?://[a-z\d][a-z\d.-]*(?::\d+)?)(/[\w.~+/-]*)(?:[?#]\S*)?", re.A | re.I)
"""All that is taken from metadata, which is a stranger's text: no other transport, and no login."""
LINK_LOCAL = re.compile(r"https?://169\.254\.")
FORGE = re.compile(r"https://(www\.)?(github\.com|bitbucket\.org|codeberg\.org)")
SOURCE_LABEL = re.compile(r"source|repo|code|git|vcs|scm", re.I)
PAGE = re.compile(r"/(-|tree|blob|issues|releases|tags|wiki|archive|commits|pulls)(/.*)?$")
MAX_CANDIDATES = 4


def given_url(text: str) -> str:
    """The value of `--repo` as a URL. A path becomes that of its repository's top."""
    text, mark, fragment = text.removeprefix("git+").partition("#subdirectory=")
    folder = Path(text).expanduser()
    if text and len(text) < 255 and folder.is_dir():
        found = host.call(["git", "-C", folder, "rev-parse", "--show-toplevel"])
        top = Path(found.stdout.removesuffix("\n")) if not found.returncode else folder
        return top.resolve().as_uri() + mark + fragment
    if scp := SCP.fullmatch(text):
        text = f"ssh://{scp[1]}/{scp[2]}"
    if not re.fullmatch(rf"({'|'.join(SCHEMES)})://(?!-)[^/\s]*/[^\s@#]+", text):
        raise InputError(
            f'--repo: "{host.redact(text)}" is no folder, and no URL of a repository. '
            f"Give a path, or a URL with one of {', '.join(SCHEMES)}."
        )
    page = PLAIN.fullmatch(text)
    return (_repository(*page.groups()) if page else text) + mark + fragment


def urls_in(releases: Iterable[Message]) -> list[str]:
    """The URLs in these releases' metadata that may be their repository, the likeliest first."""
    ranked = []
    for metadata in releases:
        links = [str(entry).partition(",")[::2] for entry in metadata.get_all("Project-URL", [])]
        links += [(field, str(metadata.get(field, ""))) for field in ("Home-page", "Download-URL")]
        for label, link in links:
            text = re.sub(r"^(git@([\w.-]+):|(ssh://git@|git://)([\w.-]+)/)", r"https://\2\4/",
                          link.strip().removeprefix("git+"))  # fmt: skip
            if not (match := PLAIN.fullmatch(text)) or LINK_LOCAL.match(text):
                continue
            url = _repository(*match.groups())
            is_hosted = FORGE.match(url) or "gitlab" in match[1] or match[2].endswith(".git")
            is_named, is_home = bool(SOURCE_LABEL.search(label)), "home" in label.lower()
            path = urlsplit(url).path
            is_account = FORGE.match(url) and (path.count("/") < 2 or path.startswith("/sponsors/"))
            if path and not is_account and (is_hosted or is_named or is_home):
                ranked.append(((not is_named, not is_hosted, not is_home), url))
    ordered = (url for _, url in sorted(ranked, key=lambda entry: entry[0]))
    return list(dict.fromkeys(ordered))[:MAX_CANDIDATES]


def web_url(url: str) -> str | None:
    """The address of a repository's pages, if it is on a server."""
    parts = urlsplit(host.redact(url))
    if parts.scheme == "file" or not parts.hostname:
        return None
    server = f"{parts.scheme}://{parts.netloc}" if "http" in parts.scheme else None
    page = (server or f"https://{parts.hostname}") + parts.path.rstrip("/").removesuffix(".git")
    return page if PLAIN.fullmatch(page) else None


def _repository(server: str, path: str) -> str:
    """The repository that a page belongs to."""
    if FORGE.fullmatch(server):
        return server.replace("//www.", "//") + "/".join(path.split("/")[:3]).rstrip("/")
    owner = "/".join(path.split("/")[:3])
    return server + (owner + PAGE.sub("", path.removeprefix(owner))).rstrip("/")
