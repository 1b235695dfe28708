"""A stored answer of `matrix blame` in words, for the terminal and the reports."""

from collections.abc import Iterator

from matrix.db.read import Row
from matrix.formatting import clip, printable, short

MOST_UNTESTED = 8


def commit_text(commit: Row) -> str:
    """A commit's hash, subject and pull request on one line."""
    number, subject = commit["pull_request"], clip(commit["subject"], 120)
    is_due = number and f"#{number}" not in subject
    return f"{short(commit['sha'])} {subject}" + f" (pull request #{number})" * bool(is_due)


def blame_lines(finding: Row) -> list[str]:
    """The gist of a finding's answer, if it has one."""
    if not (blame := finding.get("blame")):
        return []
    if commit := blame["commit"]:
        return [f"commit: {commit_text(commit)}", *filter(None, [commit["url"]])]
    if suspects := blame["suspects"]:
        return [f"commit: not known; the likeliest suspect is {commit_text(suspects[0])}"]
    return [f"commit: not known; {blame['reason']}"]


def blame_listing(blame: Row) -> list[str]:
    """The whole answer."""
    return [printable(line) for line in (*_verdict(blame), *_leads(blame), *blame["notes"])]


def _verdict(blame: Row) -> Iterator[str]:
    releases = short(f"{blame['package']} {blame['before']} -> {blame['after']}")
    if commit := blame["commit"]:
        yield f"{releases}: this commit {commit['effect']} it."
        lines = (commit_text(commit), commit["url"], commit["evidence"])
        yield from (f"  {line}" for line in lines if line)
        return
    yield f"No commit was found{f' for {releases}' * bool(blame['package'])}: {blame['reason']}"
    untested = [one for one in blame["tried"] if one["result"] not in ("good", "bad", "built")]
    for one in untested[:MOST_UNTESTED] if blame["tried"][2:] else ():
        yield f"  {short(one['sha'])} {one['result']}"


def _leads(blame: Row) -> Iterator[str]:
    if blame["suspects"]:
        yield from ("", "Suspects, the likeliest first. None of them was shown to be the cause:")
        for number, suspect in enumerate(blame["suspects"], 1):
            yield from (f"{number:>3}. {commit_text(suspect)}", f"     {suspect['why']}")
        yield ""
    if blame["functions"]:
        yield from ("", "These functions of the traceback differ between the two releases:")
        for function in blame["functions"]:
            yield from ("", f"{function['name']} in {function['file']}")
            yield from (f"  {line}" for line in function["diff"].splitlines()[2:])
        yield ""
