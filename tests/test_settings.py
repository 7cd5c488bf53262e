"""A settings file is either parsed as intended, or rejected with the location of the error."""

import re

import pytest

from harness import CHAT, get_status_and_guard, to_nanos

SECRET = "sk-proj-Zq81xVb0aLm4Tt7RrY2uKc9e"
VALID_SETTINGS = '# Café\n[limits]\nspend = { day = 12.5, month = 300 }\n\n[policies.app]\ntimeout = "45s"\n'


@pytest.fixture
def get_settings_error(gateway):
    """A function that runs a command on invalid settings, and returns its standard error."""

    def run_command(text, command="check"):
        gateway.config_path.write_bytes(text.encode())
        result = gateway.run_cli(command, check=False)
        assert (result.returncode, result.stdout) == (1, "")
        return result.stderr

    return run_command


def parse_error_location(report):
    """Returns (line number, underlined text) from an error `report`."""
    match = re.search(r"^( *(\d+) \| .*)\n( *: +)(\^+)", report, re.MULTILINE)
    assert match, report
    line, line_number, indent, carets = match.groups()
    return int(line_number), line[len(indent) : len(indent) + len(carets)]


@pytest.mark.parametrize(
    ("text", "expected_location", "suggestion"),
    [
        ('timzone = "UTC"', (1, "timzone"), "timezone"),
        ("[limit]\nspend = { day = 1 }", (1, "limit"), "limits"),
        ("[limits]\nspend = { daily = 1 }", (2, "daily"), "day"),
        ("[policies.app]\n\nspned = { day = 1 }", (3, "spned"), "spend"),
        ("[policies.app]\nmax_output_tokens = 5", (2, "max_output_tokens"), "output_tokens"),
        ('[policies.app]\nextends = "agnet"', (2, "extends"), "agent"),
        ("[tenants.acme]\nconcurency = 1", (2, "concurency"), "concurrency"),
        ('[upstreams.a]\nkind = "antropic"', (2, '"antropic"'), "anthropic"),
        ("[models.m]\ninput = 1\nouput = 1", (3, "ouput"), "output"),
    ],
    ids=lambda value: value[1] if isinstance(value, tuple) else "",
)
def test_misspelt_name_is_underlined_with_suggestion(get_settings_error, text, expected_location, suggestion):
    report = get_settings_error(text)
    assert parse_error_location(report) == expected_location
    assert f"did you mean `{suggestion}`?" in report


@pytest.mark.parametrize(
    ("text", "expected_location", "expected_advice"),
    [
        ("[models.m]\ninput = 0.000003\noutput = 15", (2, "0.000003"), "write 3.00"),
        ("[models.m]\ninput = 3\noutput = 15000", (3, "15000"), "not a real price"),
        ("[models.m]\ninput = 3", (1, "m"), "both `input` and `output`"),
        ("[limits]\nspend = 5", (2, "5"), "{ day = 20 }"),
        ("[limits]\nspend = { day = -5 }", (2, "-5"), "between 0 and"),
        ('[limits]\nspend = { day = "1,000" }', (2, '"1,000"'), "1200.50"),
        ("[limits]\nspend = { day = inf }", (2, "inf"), "not an amount of dollars"),
        ("[policies.app]\ntimeout = 30", (2, "30"), "include a unit"),
        ("[policies.app]\nconcurrency = 0", (2, "0"), "from 1 to"),
        ('[policies.a]\nextends = "a"', (2, "extends"), "extend each other"),
        ('timezone = "Asia/Taipe"', (1, '"Asia/Taipe"'), '"Asia/Taipei"'),
        ('[upstreams.local]\nkind = "vllm"', (1, "local"), "needs a `url`"),
    ],
    ids=lambda value: value[1] if isinstance(value, tuple) else "",
)
def test_invalid_value_is_underlined_with_advice(get_settings_error, text, expected_location, expected_advice):
    report = get_settings_error(text)
    assert parse_error_location(report) == expected_location
    assert expected_advice in report


@pytest.mark.parametrize("line", ["timeout 30", "timeout = 30", 'timeout\u00a0= "30s"'])
def test_error_shows_entire_line(get_settings_error, line):
    assert f"2 | {line}" in get_settings_error(f"[policies.app]\n{line}\n")


def test_misspelt_setting_prevents_startup(gateway, get_settings_error):
    assert "did you mean `spend`?" in get_settings_error(
        gateway.config_path.read_text() + "[limits]\nspnd = { day = 1 }\n", "serve"
    )
    assert not gateway.data_dir.exists()


def test_missing_upstream_key_prevents_startup(gateway):
    result = gateway.run_cli("serve", env={"PROVIDER_KEY": None}, check=False)
    assert result.returncode == 1
    assert "PROVIDER_KEY, which is not set" in result.stderr


def test_missing_config_file_does_not_fall_back_to_presets(gateway):
    result = gateway.run_cli("check", "--config", "absent.toml", check=False)
    assert result.returncode == 1
    assert "cannot read absent.toml" in result.stderr


@pytest.mark.parametrize(
    "text",
    [
        '[upstreams.a]\napi_key = "KEY"',
        '[upstreams.a]\napi_key_env = "KEY"',
        "[upstreams.a]\napi_key_env = KEY",
        '[upstreams.a]\napi_key_env = "KEY',
        '[upstreams.a]\nurl = "https://user:KEY@example.com/v1"',
        '[upstreams.a]\nurl = "https://example.com/v1?key=KEY"',
        '[upstreams.a]\nkind = "KEY"',
        '[upstreams]\nopenai = "KEY"',
        "OPENAI_API_KEY=KEY",
    ],
)
def test_pasted_secret_is_never_printed(get_settings_error, text):
    report = get_settings_error(re.sub(r"\bKEY", SECRET, text))
    assert "spendstop.toml:" in report
    assert SECRET[-12:] not in report


@pytest.mark.parametrize(("prefix", "newline"), [("", "\r\n"), ("\ufeff", "\n"), ("\ufeff", "\r\n")])
def test_bom_and_crlf_are_accepted(gateway, get_settings_error, prefix, newline):
    gateway.config_path.write_bytes((prefix + VALID_SETTINGS.replace("\n", newline)).encode())
    assert re.search(r"all keys together +\$12\.50 +\$300\.00", gateway.run_cli("check").stdout)
    assert parse_error_location(
        get_settings_error(prefix + VALID_SETTINGS.replace("timeout", "timout").replace("\n", newline))
    ) == (6, "timout")


def test_policy_inherits_all_but_overridden_window_tables(gateway):
    policies = {"base": {"extends": "agent", "choices": 3}, "app": {"extends": "base", "spend": {"month": 7}}}
    key_info = gateway.start(policies=policies).create_key(policy="app").get("/spendstop/me").json()
    quotas = {(quota["meter"], quota["window"]): quota["limit"] for quota in key_info["quotas"]}
    assert quotas == {("requests", "minute"): 600, ("tokens", "day"): 500_000_000, ("spend", "month"): "7.00"}
    assert (key_info["limits"]["choices"], key_info["limits"]["concurrency"]) == (3, 16)


@pytest.mark.parametrize("model_name", ["gpt-4o-mini", "gpt-4o-mini-2024-07-18"])
def test_price_override_applies_to_every_model_alias(gateway, provider, model_name):
    provider.set_script(input=10, output=5)
    caller = gateway.start(models={"gpt-4o-mini": {"input": 7, "output": 11}}).create_key()
    assert get_status_and_guard(caller.call(CHAT, model=model_name)) == (200, None)
    assert gateway.get_spent() == to_nanos("0.000125")


def test_relative_data_dir_is_resolved_against_settings_file(gateway):
    config_path = gateway.directory / "etc" / "other.toml"
    config_path.parent.mkdir()
    config_path.write_text('data_dir = "state"')
    gateway.run_cli("keys", "create", "app", "--config", config_path)
    assert (config_path.parent / "state" / "books.sqlite").is_file()
