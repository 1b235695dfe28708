"""Answers a request from the disk: for a `file://` index, and for the files of a bundle."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from html import escape
from pathlib import Path
from typing import IO
from urllib.parse import quote, unquote, urlsplit

import requests
import urllib3


def path_of(url: str) -> Path:
    """The path that a `file:` URL names."""
    return Path(unquote(urlsplit(url).path))


@contextmanager
def response_from(path: Path, url: str) -> Iterator[requests.Response]:
    """What a plain web server would answer. A folder gives its `index.html`, or else its names."""
    if path.is_dir() and (path / "index.html").is_file():
        path = path / "index.html"
    body: IO[bytes]
    if path.is_dir():
        links = (f'<a href="{quote(p.name)}">{escape(p.name)}</a>' for p in sorted(path.iterdir()))
        body = io.BytesIO("\n".join(["<h1>Index of a folder</h1>", *links]).encode())
    else:
        body = path.open("rb") if path.is_file() else io.BytesIO()
    with body:
        response = requests.Response()
        response.url, response.status_code = url, 200 if path.exists() else 404
        response.headers["Content-Length"] = str(body.seek(0, io.SEEK_END))
        body.seek(0)
        response.raw = urllib3.HTTPResponse(body, preload_content=False)
        yield response
