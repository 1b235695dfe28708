from datetime import datetime

import pytest

from matrix.config.options import Options
from matrix.errors import InfrastructureError, InputError
from matrix.nightly import webhook
from matrix.nightly.command import budget_seconds
from matrix.nightly.jobs import load_nightly, open_nightly
from matrix.nightly.search import dates_between
from matrix.nightly.webhook import Webhook


@pytest.fixture
def hasty(monkeypatch):
    monkeypatch.setattr(webhook, "RETRY_PAUSES", (0, 0, 0))


def test_users_text_stays_text_in_slack_and_a_long_job_crowds_out_no_other(hook):
    Webhook.of(hook.url).post(["<!channel> *a* & <http://x|y>" + "&" * 50_000, "second job"])
    (message,) = hook.messages
    assert message["mrkdwn"] is False
    assert message["text"].startswith("&lt;!channel&gt; *a* &amp; &lt;http://x|y&gt;")
    assert message["text"].endswith("&amp;" + webhook.CUT + "\n\nsecond job")
    assert len(message["text"]) < 40_000


@pytest.mark.parametrize(("status", "requests"), [(503, 3), (429, 3), (404, 1), (302, 1)])
def test_a_refusal_is_retried_only_if_it_may_pass(hook, hasty, status, requests):
    hook.status = status
    with pytest.raises(InfrastructureError, match=f"^the webhook answered {status}.$"):
        Webhook.of(hook.url).post(["text"])
    assert hook.requests == requests


def test_no_error_repeats_the_url(hook, hasty):
    hook.close()
    with pytest.raises(InfrastructureError, match="could not be reached") as down:
        Webhook.of(hook.url).post(["text"])
    with pytest.raises(InputError, match="no http") as mistyped:
        Webhook.of(hook.url.removeprefix("ht"))
    assert hook.secret not in f"{down.value}{mistyped.value}"
    with pytest.raises(InputError, match="the variable NO_SUCH_HOOK is not set"):
        Webhook.of("NO_SUCH_HOOK")


def test_a_budget_is_a_time_above_zero():
    assert list(map(budget_seconds, ["2h", "1h30m", "1.5m", "90"])) == [7200, 5400, 90, 90]
    for bad in ("", "0s", "-1h", "2 hours", "h", "1d"):
        with pytest.raises(InputError, match="--budget"):
            budget_seconds(bad)


def test_nights_are_days_apart_unless_only_their_times_differ():
    def between(*moments):
        return dates_between(*(datetime.fromisoformat(f"2024-06-{m}Z") for m in moments))

    assert between("14T02:00", "16T02:00") == ["2024-06-14", "2024-06-15", "2024-06-16"]
    assert between("15T00:00", "16T00:00") == ["2024-06-14", "2024-06-15"]
    assert between("14T02:00", "14T09:00") == ["2024-06-14T02:00:00Z", "2024-06-14T09:00:00Z"]


def test_a_night_resolves_as_of_now_unless_the_job_says_otherwise(tmp_path):
    path, stages = tmp_path / "job.toml", 'stages = [{ name = "a", run = "true" }]\n'
    path.write_text(stages)
    assert load_nightly(Options(job=str(path))).as_of == "now"
    path.write_text('as_of = "release"\n' + stages)
    assert load_nightly(Options(job=str(path))).as_of is None


def test_a_job_is_held_until_its_night_is_over_even_if_it_cannot_run(tmp_path):
    db = tmp_path / "matrix.db"
    jobs = [Options(command=["python", str(tmp_path / "missing.py")], files=[str(tmp_path)])]

    def note(nightly):
        (entry,) = nightly.run_each(jobs, None)
        return entry.exit_code, entry.document["notes"][0].split(" of ")[0]

    with open_nightly(db) as first, open_nightly(db) as second:
        assert note(first)[0] == 2
        assert note(second) == (3, "another nightly")
    with open_nightly(db) as third:
        assert note(third)[0] == 2
