import os
import subprocess
import sys
from pathlib import Path

import pytest

from kernelagent.agent.llm.endpoint.settings import HOSTED_URL, resolve
from kernelagent.errors import UsageError
from kernelagent.runs.exchange import EndpointSettings as Settings

KEY = "sk-test-0123456789abcdefghij"
LOCAL = "http://127.0.0.1:8000/v1"
REMOTE = "https://llm.example/v1"


def test_flags_come_before_the_environment_and_that_before_the_file(monkeypatch):
    Path(".env").write_text(
        f"\ufeffKERNELAGENT_MODEL=file\r\nOPENAI_BASE_URL={REMOTE}\r\nexport OPENAI_API_KEY='{KEY}'\r\n"
    )
    connection = resolve(Settings())
    assert connection.settings == Settings(model="file", base_url=REMOTE)
    assert connection.key.get_secret_value() == KEY
    assert "OPENAI_API_KEY" not in os.environ
    monkeypatch.setenv("KERNELAGENT_MODEL", "environment")
    assert resolve(Settings()).settings.model == "environment"
    assert resolve(Settings(model="flag", base_url=LOCAL)).settings == Settings(model="flag", base_url=LOCAL)


def test_what_is_missing_is_named():
    with pytest.raises(UsageError, match=r"--model.*KERNELAGENT_MODEL.*OPENAI_API_KEY.*OPENAI_BASE_URL"):
        resolve(Settings())
    with pytest.raises(UsageError, match="Set OPENAI_API_KEY"):
        resolve(Settings(model="m"))
    assert resolve(Settings(model="m", base_url=LOCAL)).key is None


def test_no_secret_is_stored_or_shown(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    flags = Settings(model="m", base_url="https://me:hunter2@llm.example/v1/?token=abcdef#x")
    connection = resolve(flags)
    assert connection.settings.base_url == REMOTE
    shown = repr(connection) + connection.model_dump_json() + flags.model_dump_json()
    assert not any(secret in shown for secret in (KEY, "hunter2", "abcdef"))


@pytest.mark.parametrize(
    ("flags", "variables", "named"),
    [
        ({"base_url": "localhost:8000"}, {}, "--base-url"),
        ({"base_url": "http://[::1"}, {}, "--base-url"),
        ({"base_url": "http://localhost:port/v1"}, {}, "--base-url"),
        ({"temperature": float("nan")}, {}, "--temperature"),
        ({"max_tokens": 0}, {}, "--max-tokens"),
        ({"context": -1}, {}, "--context"),
        ({"extra_body": {"n": 4}}, {}, "--extra-body"),
        ({"extra_body": {"api_key": KEY}}, {"OPENAI_API_KEY": KEY}, "Take the key out"),
        ({}, {"OPENAI_API_KEY": "sk-\u201cabc"}, "OPENAI_API_KEY"),
        ({}, {"KERNELAGENT_PRICES": "cheap"}, "KERNELAGENT_PRICES"),
        ({}, {"KERNELAGENT_REPLY_SECONDS": "0"}, "KERNELAGENT_REPLY_SECONDS"),
    ],
)
def test_a_bad_setting_is_named(monkeypatch, flags, variables, named):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(UsageError, match=named):
        resolve(Settings(**{"model": "m", "base_url": LOCAL} | flags))


def test_stored_settings_fill_what_the_flags_leave_unset(monkeypatch):
    monkeypatch.setenv("KERNELAGENT_MODEL", "environment")
    stored = Settings(model="stored", base_url=LOCAL, temperature=0.7, max_tokens=10)
    resumed = resolve(Settings(temperature=0), stored).settings
    assert resumed == Settings(model="stored", base_url=LOCAL, temperature=0, max_tokens=10)


@pytest.mark.parametrize(
    ("url", "key"), [(REMOTE, KEY), (REMOTE, ""), (LOCAL, KEY), ("http://localhost@llm.example/v1", "")]
)
def test_a_stored_url_alone_is_not_trusted(monkeypatch, url, key):
    monkeypatch.setenv("OPENAI_API_KEY", key)
    stored = Settings(model="m", base_url=url)
    with pytest.raises(UsageError, match="--base-url"):
        resolve(Settings(), stored)
    assert resolve(Settings(base_url=url), stored).url.get_secret_value() == url


def test_the_users_own_url_is_resumed_with_its_credentials(monkeypatch):
    own = "https://me:hunter2@llm.example/v1/"
    monkeypatch.setenv("OPENAI_BASE_URL", own)
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    assert resolve(Settings(), Settings(model="m", base_url=REMOTE)).url.get_secret_value() == own


def test_the_settings_load_without_the_slow_libraries():
    code = "import sys, kernelagent.agent.llm.endpoint.settings; print({'openai', 'genai_prices'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def configure(monkeypatch, environment, file):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    Path(".env").write_text("".join(f"{name}={value}\n" for name, value in file.items()))


def setting(key=None, url=None):
    return {name: value for name, value in {"OPENAI_API_KEY": key, "OPENAI_BASE_URL": url}.items() if value}


@pytest.mark.parametrize(
    ("environment", "file", "flag", "url", "key"),
    [
        (setting("shell"), setting(url=REMOTE), None, REMOTE, None),
        (setting("shell"), setting(url=LOCAL), None, LOCAL, None),
        (setting("shell"), setting(url=f"{HOSTED_URL}.example"), None, f"{HOSTED_URL}.example", None),
        (setting("shell"), setting("file", REMOTE), None, REMOTE, "file"),
        (setting("shell"), setting("your-key-here", f"{HOSTED_URL}/"), None, HOSTED_URL, "shell"),
        (setting("shell"), setting("${OPENAI_API_KEY}"), None, HOSTED_URL, "shell"),
        (setting("shell"), setting(url=REMOTE), REMOTE, REMOTE, "shell"),
        (setting("shell"), setting("file", REMOTE), REMOTE, REMOTE, "file"),
        (setting("shell", LOCAL), setting("file", REMOTE), None, LOCAL, "shell"),
        (setting(url=REMOTE), setting("file"), None, REMOTE, None),
        (setting(url=REMOTE), setting("file", REMOTE), None, REMOTE, "file"),
        ({}, setting("file"), None, HOSTED_URL, "file"),
        ({}, setting("file"), REMOTE, REMOTE, "file"),
    ],
)
def test_a_key_goes_only_to_a_url_from_its_own_source_or_a_flag(monkeypatch, environment, file, flag, url, key):
    configure(monkeypatch, environment, file)
    for stored in (None, Settings(base_url=url)):
        connection = resolve(Settings(model="m", base_url=flag), stored)
        assert (connection.settings.base_url, connection.key and connection.key.get_secret_value()) == (url, key)


@pytest.mark.parametrize(
    "file",
    [
        setting("${OTHER_TOKEN}", REMOTE),
        setting('"$OTHER_TOKEN"', REMOTE),
        setting("$(pass show openai)", REMOTE),
        setting(url=REMOTE + "/${OTHER_TOKEN}"),
        setting(url=REMOTE) | {"KERNELAGENT_MODEL": "${OTHER_TOKEN:-m}"},
    ],
)
def test_the_file_is_not_filled_from_the_environment(monkeypatch, file):
    configure(monkeypatch, {"OTHER_TOKEN": KEY}, {"KERNELAGENT_MODEL": "m"} | file)
    with pytest.raises(UsageError, match=r"in \./\.env refers to a variable"):
        resolve(Settings())


@pytest.mark.parametrize(
    "line",
    [
        f'OPENAI_BASE_URL="{REMOTE}',
        f"OPENAI_BASE_URL: {REMOTE}",
        f"OPENAI_BASE_URL:{REMOTE}",
        f"OPENAI_BASE_URL\n{REMOTE}",
        f"set OPENAI_BASE_URL={REMOTE}",
        f'$env:OPENAI_BASE_URL = "{REMOTE}"',
        f"openai_base_url={REMOTE}",
        f"\u200bOPENAI_BASE_URL={REMOTE}",
        f"OTHER='{KEY}",
    ],
)
def test_a_line_that_cannot_be_read_is_named_and_not_shown(monkeypatch, line):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    Path(".env").write_text(f"# Settings\r\nA=1\r\n\r\n  {line}\r\nB=2")
    with pytest.raises(UsageError, match=r"line 4 of \./\.env") as raised:
        resolve(Settings(model="m"))
    assert KEY not in str(raised.value)


def test_what_other_programs_keep_in_the_file_is_no_obstacle():
    others = '# f\xfcr Docker\nPASSED_ON\nHOME_DIR=${HOME}/x\nCERTIFICATE="a\nb"\nAZURE_OPENAI_API_KEY=x\n'
    Path(".env").write_text(f"{others}OPENAI_BASE_URL = {LOCAL}  # mine\nOPENAI_API_KEY=\n", encoding="cp1252")
    connection = resolve(Settings(model="m"))
    assert (connection.settings.base_url, connection.key) == (LOCAL, None)
