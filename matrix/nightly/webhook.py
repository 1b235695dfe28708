"""Posts text as Slack takes it. The URL is a secret, so no message may hold any part of it."""

import html
import re
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Self

import requests

from matrix import host
from matrix.errors import InfrastructureError, InputError

RETRY_PAUSES = (0, 1, 3)
TIMEOUT = 20
MOST_CHARACTERS = 30_000
"""Slack cuts a message off at 40,000."""
CUT = "\n[cut short: see `matrix results`]"


@dataclass(frozen=True)
class Webhook:
    """The URL that `--notify` posts to."""

    url: str = field(repr=False)

    @classmethod
    def of(cls, given: str) -> Self:
        """Take the value of `--notify`: a URL, or a variable that holds one."""
        if not (name := variable_in(given)):
            return cls(given)
        if not (url := host.VARIABLES.get(name, "").strip()):
            raise InputError(f"--notify: the variable {name} is not set. Set it to the URL.")
        _check(url, f"--notify: the variable {name}")
        return cls(url)

    def post(self, parts: Sequence[str]) -> None:
        """Post one message, in which each part has an equal share of the room. It retries."""
        text = "\n\n".join(_escaped(part, MOST_CHARACTERS // len(parts)) for part in parts)
        body = {"text": text, "mrkdwn": False}
        for pause in RETRY_PAUSES:
            time.sleep(pause)
            try:
                # A redirect would turn the POST into a GET, and lose the message.
                reply = requests.post(self.url, json=body, timeout=TIMEOUT, allow_redirects=False)
            except (OSError, ValueError) as error:
                problem = f"could not be reached ({type(error).__name__})"
                continue
            if 200 <= (status := reply.status_code) < 300:
                return
            problem = f"answered {status}"
            if status < 500 and status != 429:
                break
        raise InfrastructureError(f"the webhook {problem}.")


def variable_in(given: str) -> str | None:
    """Return the variable that `--notify` names; None if it gives the URL itself."""
    if match := re.fullmatch(r"\$?([A-Za-z_][A-Za-z0-9_]*)", given):
        return match[1]
    _check(given, "--notify")
    return None


def _check(url: str, place: str) -> None:
    if not re.fullmatch(r"https?://[^\s/]\S*", url):
        raise InputError(
            f"{place} holds no http(s) URL. Give the webhook's URL, or a variable that holds it."
        )


def _escaped(text: str, room: int) -> str:
    """To Slack `<...>` is a link or a call such as `<!channel>`, even where markup is off."""
    escaped = html.escape(text, quote=False)
    return escaped if len(escaped) <= room else re.sub(r"&\w*$", "", escaped[:room]) + CUT
