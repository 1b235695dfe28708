import pytest

from matrix import host
from matrix.credentials import is_secret_name, masked, typed_secrets
from matrix.repro.privacy import Privacy
from matrix.repro.replay import indexes_of


def test_a_credential_is_told_by_its_name():
    secret = ["HF_TOKEN", "PGPASSWORD", "WANDB_KEY", "AZURE_STORAGE_KEY", "DB_PASS", "apikey"]
    harmless = ["EOS_TOKEN", "PAD_TOKEN_ID", "TOKENIZERS_PARALLELISM", "CACHE_KEY", "PWD", "PASS"]
    assert list(filter(is_secret_name, secret + harmless)) == secret


@pytest.mark.parametrize(
    ("command", "found"),
    [
        (["a", "--password", "x y", "--api-key=z"], {"PASSWORD": "x y", "API_KEY": "z"}),
        (["sh", "-c", "get --password 'x y'; run"], {"PASSWORD": "x y"}),
        (["sh", "-c", "PGPASSWORD=x psql&&run"], {"PGPASSWORD": "x"}),
        (["sh", "-c", "echo it's --token x"], {"TOKEN": "x"}),
        (["sh", "-c", 'get --password "$DB_PASS"'], {}),
        (["a", "--eos-token", "<|endoftext|>", "--token", "--fast"], {}),
    ],
)
def test_credentials_are_found_in_a_command(command, found):
    assert dict(typed_secrets(command)) == found


def test_a_log_loses_only_values_that_are_long_and_named_like_a_secret():
    variables = {"A_KEY": "hunter2", "B_KEY": "hunter22\n", "C_KEY": "401", "MODE": "strict"}
    assert masked("401 strict hunter22, hunter2", variables) == "401 strict <secret>, <secret>"


def test_a_signed_url_loses_its_query():
    privacy, url = Privacy({}, {}), "https://files.test/a.whl"
    signed = f"{url}?Expires=1&X-Amz-Signature=abc123&v=2"
    assert privacy.scrub(f"'{signed}' {url}?raw=1") == f"'{url}' {url}?raw=1"
    assert privacy.hide(signed) == f"{url}<secret>"
    assert privacy.holds_secret("get.py", signed)


def test_the_token_of_an_index_is_read_again(monkeypatch):
    monkeypatch.setitem(host.VARIABLES, "OURS", "me:hunter2")
    own = {"url": "https://own.test", "packages": ["lib"], "dates_from": "", "token_env": "OURS"}
    stored = {"default": "https://all.test", "extra": [], "find_links": [], "registries": [own]}
    (asked,) = indexes_of({"indexes": stored}).asked_for("lib")
    assert (asked.url, asked.login) == ("https://own.test", ("me", "hunter2"))
