"""A JWT from an identity provider is accepted as a key, and its claims determine attribution."""

import hmac
import json
import time

import jwt
import pytest
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat
from jwt.utils import base64url_encode

from harness import CHAT, get_status_and_guard, wait_until
from identity_provider import AUDIENCE, IdentityProvider, build_claims, get_private_key, sign_token
from operations import HIGH_LIMITS, OK, get_error_message, reload_settings

pytest_plugins = ["detection.fixtures"]

AUTH_REFUSAL = (401, "auth")


@pytest.fixture
def issuer(gateway):
    with IdentityProvider() as issuer:
        gateway.configure(HIGH_LIMITS, identity={"corp": issuer.settings})
        yield issuer


def call_with_token(gateway, bearer_token, **fields):
    return gateway.create_caller(bearer_token).call(CHAT, **fields)


def forge_hs256_token_with_public_key():
    secret = (
        get_private_key("first", "RS256").public_key().public_bytes(Encoding.PEM, PublicFormat.SubjectPublicKeyInfo)
    )
    parts = [{"alg": "HS256", "kid": "first"}, build_claims()]
    signing_input = b".".join(base64url_encode(json.dumps(part).encode()) for part in parts)
    return (signing_input + b"." + base64url_encode(hmac.digest(secret, signing_input, "sha256"))).decode()


def forge_token_with_swapped_claims():
    (header, _, signature) = sign_token().split(".")
    claims = sign_token(sub="root").split(".")[1]
    return f"{header}.{claims}.{signature}"


def test_token_acts_as_key_named_after_subject_and_is_not_forwarded(gateway, provider, issuer, api):
    bearer_token = sign_token()
    assert get_status_and_guard(gateway.start().create_caller(bearer_token).call(api)) == OK
    assert [(call["key"], call["user"]) for call in gateway.list_calls()] == [("corp:ada", "ada")]
    assert gateway.get_spent(key="corp:ada") == provider.billed_nanos
    assert bearer_token not in str(provider.requests[0].headers)


@pytest.mark.parametrize("algorithm", ["ES256", "PS256", "EdDSA"])
def test_other_algorithms_are_accepted_only_when_configured(gateway, issuer, algorithm):
    issuer.publish("other", algorithm)
    gateway.start(identity={"corp": {"algorithms": [algorithm]}})
    assert [
        get_status_and_guard(call_with_token(gateway, bearer_token))
        for bearer_token in (sign_token("other", algorithm), sign_token())
    ] == [OK, AUTH_REFUSAL]


def test_invalid_token_is_refused_with_reason(gateway, provider, issuer):
    issuer.publish("encryption", use="enc")
    issuer.keys.append({"kty": "oct", "kid": "shared", "k": base64url_encode(b"s" * 32).decode()})
    now = int(time.time())
    invalid_tokens = [
        (sign_token(iss="https://elsewhere.test/"), "issuer"),
        (sign_token(iss=None), "issuer"),
        (sign_token(aud="another-app"), "audience"),
        (sign_token(aud=[]), "aud"),
        (sign_token(aud=None), "`aud`"),
        (sign_token(exp=now - 60), "expired"),
        (sign_token(exp=None), "`exp`"),
        (sign_token(exp="never"), "token"),
        (sign_token(exp=-1), "token"),
        (sign_token(nbf=now + 600), "not valid yet"),
        (sign_token(sub=None), "`sub`"),
        (sign_token(sub=""), "`sub`"),
        (sign_token(sub="x" * 257), "`sub`"),
        (sign_token("unpublished"), "does not publish"),
        (sign_token("encryption"), "does not publish"),
        (sign_token("unpublished", header={"kid": "first"}), "signature"),
        (sign_token("unpublished", header={}), "signature"),
        (forge_token_with_swapped_claims(), "signature"),
        (forge_hs256_token_with_public_key(), "algorithm"),
        (jwt.encode(build_claims(), jwt.Key.load(b"s" * 32, "HS256"), "HS256", {"kid": "shared"}), "algorithm"),
        (jwt.encode(build_claims(), None, "none"), "not a valid JWT"),
        (sign_token().rpartition(".")[0] + ".", "token"),
        ("eyJhbGci.is.not-one", "not a valid JWT"),
    ]
    gateway.start()
    for bearer_token, reason in invalid_tokens:
        response = call_with_token(gateway, bearer_token)
        assert (get_status_and_guard(response), reason in get_error_message(response)) == (AUTH_REFUSAL, True), (
            reason,
            response.text,
        )
        assert bearer_token not in response.text
    assert provider.requests == []


def test_token_may_have_multiple_audiences_and_no_key_id(gateway, issuer):
    assert (
        get_status_and_guard(call_with_token(gateway.start(), sign_token(header={}, aud=["another-app", AUDIENCE])))
        == OK
    )


@pytest.mark.parametrize("expiry", [4_102_444_800.5, 4_102_444_800_000, 2**63])
def test_unusual_expiry_values_are_accepted(gateway, issuer, expiry):
    caller = gateway.start().create_caller(sign_token(exp=expiry))
    mint_response = gateway.http.post(gateway.url + "/spendstop/keys", headers=CHAT.build_headers(caller.key))
    assert [
        get_status_and_guard(caller.call(CHAT)),
        get_status_and_guard(caller.get("/spendstop/me")),
        get_status_and_guard(mint_response),
    ] == [OK, OK, (201, None)]


def test_cached_token_is_refused_after_expiry(gateway, issuer, clock):
    gateway.start()
    bearer_token = sign_token(exp=int(clock.now.timestamp()))
    assert get_status_and_guard(call_with_token(gateway, bearer_token)) == OK
    # Advance past the 5 s allowance for clock skew.
    clock.advance(seconds=6)
    assert get_status_and_guard(gateway.create_caller(bearer_token).get("/spendstop/me")) == AUTH_REFUSAL


def test_new_signing_key_is_fetched_and_withdrawn_key_is_dropped(gateway, issuer):
    old_token = sign_token()
    new_token = sign_token("second")
    assert get_status_and_guard(call_with_token(gateway.start(), old_token)) == OK
    issuer.keys.clear()
    issuer.publish("second")
    wait_until(lambda: get_status_and_guard(call_with_token(gateway, new_token)) == OK)
    assert get_status_and_guard(call_with_token(gateway, old_token)) == AUTH_REFUSAL


def test_unknown_key_ids_do_not_flood_identity_provider(gateway, issuer):
    gateway.start()
    start_time = time.monotonic()
    for index in range(40):
        assert get_status_and_guard(call_with_token(gateway, sign_token(header={"kid": str(index)}))) == AUTH_REFUSAL
    assert issuer.fetch_count <= 1 + time.monotonic() - start_time


def test_cached_signing_keys_survive_provider_outage_and_reload(gateway, issuer):
    assert get_status_and_guard(call_with_token(gateway.start(), sign_token())) == OK
    issuer.status = 500
    wait_until(lambda: call_with_token(gateway, sign_token("second")).is_error and issuer.fetch_count > 1)
    reload_settings(gateway)
    assert get_status_and_guard(call_with_token(gateway, sign_token(sub="grace"))) == OK


def test_missing_jwks_returns_retryable_error_and_api_keys_still_work(gateway, issuer):
    issuer.status = 500
    response = call_with_token(gateway.start(), sign_token())
    assert (
        response.status_code,
        response.headers["retry-after"],
        get_status_and_guard(gateway.create_key().call(CHAT)),
    ) == (503, "1", OK)
    issuer.status = 200
    wait_until(lambda: get_status_and_guard(call_with_token(gateway, sign_token())) == OK)


def test_jwks_can_be_loaded_from_file(gateway, issuer):
    (gateway.directory / "keys.json").write_text(json.dumps({"keys": issuer.keys}))
    gateway.start(identity={"corp": {"jwks": "keys.json"}})
    assert (get_status_and_guard(call_with_token(gateway, sign_token())), issuer.fetch_count) == (OK, 0)


def test_new_token_does_not_reset_subject_quota(gateway, issuer):
    gateway.start({"requests": {"total": 1}})
    bearer_tokens = [sign_token(jti="1"), sign_token(jti="2"), sign_token(sub="grace")]
    assert [get_status_and_guard(call_with_token(gateway, bearer_token)) for bearer_token in bearer_tokens] == [
        OK,
        (429, "requests"),
        OK,
    ]


def test_claims_set_key_tenant_and_user_regardless_of_request(gateway, issuer):
    claims = {"key": "azp", "tenant": "org.id", "user": "https://example.test/email"}
    gateway.start(identity={"corp": {"claims": claims}}, tenants={"42": {"requests": {"total": 1}}})
    bearer_token = sign_token(azp="web/app", org={"id": 42}, **{"https://example.test/email": "ada@example.test"})
    assert (
        get_status_and_guard(
            call_with_token(gateway, bearer_token, headers={"x-spendstop-user": "grace"}, user="grace")
        )
        == OK
    )
    [logged_call] = gateway.list_calls()
    assert (logged_call["key"], logged_call["tenant"], logged_call["user"]) == (
        "corp:web%2Fapp",
        "42",
        "ada@example.test",
    )
    assert get_status_and_guard(call_with_token(gateway, bearer_token)) == (429, "requests")
    assert "`org.id`" in get_error_message(
        call_with_token(gateway, sign_token(azp="web", **{"https://example.test/email": "a"}))
    )


def test_claim_selects_first_matching_policy_in_settings_order(gateway, issuer):
    policies = {"engineers": "agent", "staff": "chat"}
    gateway.start(identity={"corp": {"claims": {"policy": "groups"}, "policies": policies}})

    def get_policy_for_groups(groups):
        return gateway.create_caller(sign_token(groups=groups)).get("/spendstop/me").json().get("policy")

    assert list(map(get_policy_for_groups, [["staff", "engineers"], "staff", ["agent"], None])) == [
        "agent",
        "chat",
        None,
        None,
    ]


def test_subject_can_be_frozen(gateway, issuer):
    gateway.start().run_cli("freeze", "--key", "corp:ada")
    assert [get_status_and_guard(call_with_token(gateway, sign_token(sub=name))) for name in ("ada", "grace")] == [
        (403, "frozen"),
        OK,
    ]


def test_key_minted_by_token_inherits_its_user_and_expiry(gateway, issuer):
    jwt_caller = gateway.start().create_caller(sign_token(exp=int(time.time()) + 120))
    mint_request = {"expires": "50m", "user": "grace"}
    minted_key = gateway.http.post(
        gateway.url + "/spendstop/keys", headers=CHAT.build_headers(jwt_caller.key), json=mint_request
    ).json()
    assert minted_key["expires"][:19] <= jwt_caller.get("/spendstop/me").json()["expires"][:19]
    assert (get_status_and_guard(call_with_token(gateway, minted_key["key"])), gateway.list_calls()[0]["user"]) == (
        OK,
        "ada",
    )


def test_removing_issuer_invalidates_its_tokens_and_their_minted_keys(gateway, issuer):
    bearer_token = sign_token()
    minted_key = (
        gateway.start()
        .http.post(gateway.url + "/spendstop/keys", headers=CHAT.build_headers(bearer_token))
        .json()["key"]
    )
    reload_settings(gateway, identity=None)
    assert [get_status_and_guard(call_with_token(gateway, key)) for key in (bearer_token, minted_key)] == [
        AUTH_REFUSAL
    ] * 2


def test_check_reports_that_only_shared_budget_bounds_issuer_subjects(gateway, issuer):
    assert "corp" in gateway.run_cli("check").stdout


@pytest.mark.parametrize(
    ("changes", "expected_error"),
    [
        ({"algorithms": ["HS256"]}, "public-key algorithms"),
        ({"jwks": "http://login.example.test/keys.json"}, "use https"),
        ({"jwks": "missing.json"}, "missing.json"),
        ({"audience": None}, "audience"),
        ({"policy": "agnet"}, "no policy `agnet`"),
        ({"policies": {"staff": "chat"}}, "must be set together"),
    ],
)
def test_unsafe_or_invalid_issuer_settings_fail_check(gateway, issuer, changes, expected_error):
    result = gateway.configure(identity={"corp": changes}).run_cli("check", check=False)
    assert result.returncode == 1
    assert expected_error in result.stderr
