"""Key creation, listing, rotation, revocation and expiry, through both the CLI and the admin API."""

import json
import stat
from datetime import datetime, timedelta

import pytest

from harness import CHAT, PROMPT, PROVIDER_KEY, get_status_and_guard, to_nanos, wait_until

OK = (200, None)
AUTH_REFUSAL = (401, "auth")


class KeyCommandError(Exception):
    pass


class AdminApiKeyClient:
    def __init__(self, gateway):
        self.gateway = gateway

    def create_key(self, name, **fields):
        return self.gateway.create_caller(self._send_request("POST", "", json={"name": name, **fields})["key"])

    def list_keys(self):
        return self._send_request("GET", "")["keys"]

    def rotate_key(self, name):
        return self.gateway.create_caller(self._send_request("POST", f"/{name}/rotate")["key"])

    def revoke_key(self, name):
        self._send_request("DELETE", f"/{name}")

    def _send_request(self, method, path, **options):
        response = self.gateway.call_admin_api(method, "/admin/keys" + path, **options)
        if response.is_client_error:
            raise KeyCommandError(response.json()["error"]["message"])
        return response.raise_for_status().json()


class CliKeyClient:
    def __init__(self, gateway, stops_gateway=False):
        self.gateway = gateway
        self.stops_gateway = stops_gateway

    def create_key(self, name, **fields):
        options = [f"--{option}={value}" for option, value in fields.items()]
        return self.gateway.create_caller(self._run_command("create", name, *options))

    def list_keys(self):
        return json.loads(self._run_command("list", "--json"))

    def rotate_key(self, name):
        return self.gateway.create_caller(self._run_command("rotate", name))

    def revoke_key(self, name):
        self._run_command("revoke", name)

    def _run_command(self, *arguments):
        if self.stops_gateway:
            self.gateway.stop()
        result = self.gateway.run_cli("keys", *arguments, check=False)
        if self.stops_gateway:
            self.gateway.start()
        if result.returncode:
            raise KeyCommandError(result.stderr)
        return result.stdout.strip()


@pytest.fixture(params=["admin API", "CLI while serving", "CLI while stopped"])
def key_client(request, gateway):
    gateway.start(policy={"spend": {"total": 1}}, tenants={"acme": {"spend": {"total": 9}}})
    return (
        AdminApiKeyClient(gateway)
        if request.param == "admin API"
        else CliKeyClient(gateway, "stopped" in request.param)
    )


def test_new_key_works_and_is_listed_without_secret(key_client, gateway):
    caller = key_client.create_key("café bot", policy="agent", tenant="acme")
    assert get_status_and_guard(caller.call(CHAT)) == OK
    [listed_key] = key_client.list_keys()
    assert listed_key.items() >= {"name": "café bot", "policy": "agent", "tenant": "acme", "status": "active"}.items()
    assert caller.key not in json.dumps(listed_key) + gateway.run_cli("keys", "list").stdout


def test_rotation_invalidates_old_secret_and_keeps_spend(key_client, provider):
    old_caller = key_client.create_key("app", policy="chat")
    old_caller.call(CHAT)
    new_caller = key_client.rotate_key("app")
    assert get_status_and_guard(old_caller.call(CHAT)) == AUTH_REFUSAL
    assert to_nanos(new_caller.call(CHAT).headers["x-spendstop-remaining-usd"]) == to_nanos(1) - provider.billed_nanos
    assert len(provider.requests) == 2


def test_revocation_is_permanent_affects_one_key_and_keeps_spend(key_client, provider):
    revoked_caller = key_client.create_key("app")
    other_caller = key_client.create_key("other")
    revoked_caller.call(CHAT)
    key_client.revoke_key("app")
    assert [
        get_status_and_guard(revoked_caller.call(CHAT)),
        get_status_and_guard(other_caller.get("/spendstop/me")),
    ] == [AUTH_REFUSAL, OK]
    assert {key["name"]: key["status"] for key in key_client.list_keys()} == {"app": "revoked", "other": "active"}
    with pytest.raises(KeyCommandError, match="revoked"):
        key_client.rotate_key("app")
    recreated_caller = key_client.create_key("app", policy="chat")
    assert (
        to_nanos(recreated_caller.call(CHAT).headers["x-spendstop-remaining-usd"])
        == to_nanos(1) - provider.billed_nanos
    )
    assert get_status_and_guard(revoked_caller.call(CHAT)) == AUTH_REFUSAL


def test_key_works_until_it_expires(key_client):
    long_lived_caller = key_client.create_key("long-lived", expires="30d")
    short_lived_caller = key_client.create_key("short-lived", expires="50ms")
    wait_until(lambda: get_status_and_guard(short_lived_caller.get("/spendstop/me")) == AUTH_REFUSAL)
    assert "expired" in short_lived_caller.call(CHAT).json()["error"]["message"]
    assert get_status_and_guard(long_lived_caller.call(CHAT)) == OK
    keys_by_name = {key["name"]: key for key in key_client.list_keys()}
    created_at, expires_at = (
        datetime.fromisoformat(keys_by_name["long-lived"][field]) for field in ("created", "expires")
    )
    assert (keys_by_name["short-lived"]["status"], expires_at - created_at) == ("expired", timedelta(days=30))


def test_invalid_key_creation_is_rejected_with_cause(key_client):
    caller = key_client.create_key("app")
    for name, fields, expected_error in [
        ("app", {}, "exists"),
        ("a/b", {}, "no `/`"),
        ("new", {"policy": "agnet"}, "no policy `agnet`"),
        ("new", {"tenant": "ACME"}, "`acme`"),
        ("new", {"expires": "2001-01-01"}, "in the past"),
        ("new", {"expires": "01/02/2099"}, "`expires` must be a value such as"),
    ]:
        with pytest.raises(KeyCommandError, match=expected_error):
            key_client.create_key(name, **fields)
    assert [key["name"] for key in key_client.list_keys()] == ["app"]
    assert get_status_and_guard(caller.call(CHAT)) == OK


def test_secret_passed_as_key_name_is_not_echoed(key_client):
    caller = key_client.create_key("app")
    with pytest.raises(KeyCommandError, match="no key has that name") as error_info:
        key_client.revoke_key(caller.key)
    assert caller.key not in str(error_info.value)


def test_expiry_date_starts_in_configured_timezone(gateway):
    key_client = AdminApiKeyClient(gateway.start(timezone="Asia/Taipei"))
    key_client.create_key("app", expires="2099-06-30")
    assert key_client.list_keys()[0]["expires"] == "2099-06-29T16:00:00Z"


def test_revocation_survives_kill(gateway):
    caller = gateway.start().create_key()
    AdminApiKeyClient(gateway).revoke_key("app")
    gateway.kill()
    gateway.start()
    assert get_status_and_guard(caller.call(CHAT)) == AUTH_REFUSAL


def test_key_with_removed_policy_is_refused(gateway):
    caller = gateway.start(policies={"trial": {"spend": {"total": 0.1}}}).create_key(policy="trial")
    gateway.restart(policies={"trial": None})
    assert get_status_and_guard(caller.call(CHAT)) == AUTH_REFUSAL


@pytest.mark.parametrize(("header", "value_format"), [("authorization", "Bearer {}"), ("x-api-key", "{}")])
def test_key_is_accepted_in_either_sdk_header(gateway, api, header, value_format):
    key = gateway.start().create_key().key

    def send_with_headers(headers):
        return get_status_and_guard(
            gateway.http.post(gateway.url + api.route, json=api.build_request(PROMPT), headers=headers)
        )

    assert [send_with_headers({}), send_with_headers({header: value_format.format(key[:-1])})] == [
        AUTH_REFUSAL,
        AUTH_REFUSAL,
    ]
    assert send_with_headers({header: value_format.format(key)}) == OK


def test_every_admin_route_requires_token(gateway):
    caller = gateway.start().create_key()
    routes = ["GET keys", "POST keys", "DELETE keys/app", "POST keys/app/rotate", "DELETE keys/app/breaches"]
    for method, path in map(str.split, [*routes, "GET usage", "GET calls"]):
        for headers in [{}, CHAT.build_headers("wrong-token-0123456789"), CHAT.build_headers(caller.key)]:
            url = f"{gateway.admin_url}/admin/{path}"
            assert gateway.http.request(method, url, headers=headers, json={"name": "new"}).status_code == 401, path
    assert get_status_and_guard(caller.call(CHAT)) == OK


def test_admin_token_is_not_accepted_as_client_key(gateway):
    assert (
        get_status_and_guard(gateway.start().create_caller(gateway.env["SPENDSTOP_ADMIN_TOKEN"]).call(CHAT))
        == AUTH_REFUSAL
    )


def test_generated_admin_token_is_readable_only_by_owner(gateway):
    gateway.start(env={"SPENDSTOP_ADMIN_TOKEN": None})
    token_path = gateway.data_dir / "admin-token"
    url = gateway.admin_url + "/admin/keys"
    token = token_path.read_text().strip()
    gateway.secrets.add(token)
    assert stat.S_IMODE(token_path.stat().st_mode) == 0o600
    assert [gateway.http.get(url, headers=headers).status_code for headers in [{}, CHAT.build_headers(token)]] == [
        401,
        200,
    ]
    assert get_status_and_guard(CliKeyClient(gateway).create_key("app").call(CHAT)) == OK


def test_short_admin_token_prevents_startup(gateway):
    result = gateway.run_cli("serve", env={"SPENDSTOP_ADMIN_TOKEN": "admin"}, check=False)
    assert result.returncode == 1
    assert "at least 16 characters" in result.stderr


def test_no_secret_or_prompt_is_written_to_disk(gateway):
    old_caller = gateway.start().create_key("findable-name")
    new_caller = AdminApiKeyClient(gateway).rotate_key("findable-name")
    assert get_status_and_guard(new_caller.call(CHAT)) == OK
    gateway.kill()
    stored_bytes = b"".join(file.read_bytes() for file in gateway.directory.rglob("*") if file.is_file())
    assert b"findable-name" in stored_bytes
    assert not [
        text
        for text in (old_caller.key[-16:], new_caller.key[-16:], PROVIDER_KEY, PROMPT)
        if text.encode() in stored_bytes
    ]
