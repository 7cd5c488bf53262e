"""TLS on both listeners, HTTP/2 with and without TLS, and certificate renewal under traffic."""

import ssl

import httpx
import pytest
import trustme
from h2.errors import ErrorCodes

from harness import CHAT, WAIT_TIMEOUT_SECONDS, get_status_and_guard, read_events, wait_until
from harness.model_output import OUTPUT_WORD
from http2_caller import Http2Caller, open_connection
from operations import HIGH_LIMITS, OK, RELOAD_FAILED, RELOAD_SUCCEEDED, reload_settings, wait_for_queue


def issue_certificate(gateway, name="tls", host="127.0.0.1"):
    """Writes a certificate from a new authority. Returns the `tls` setting for it, and the authority."""
    authority = trustme.CA()
    tls_settings = {"certificate": f"{name}.crt", "key": f"{name}.key"}
    certificate = authority.issue_cert(host)
    certificate.cert_chain_pems[0].write_to_path(gateway.directory / tls_settings["certificate"])
    certificate.private_key_pem.write_to_path(gateway.directory / tls_settings["key"])
    gateway.secrets.add(certificate.private_key_pem.bytes().decode().splitlines()[1])
    return tls_settings, authority


def is_trusted(url, authority):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    authority.configure_trust(context)
    try:
        context.wrap_socket(open_connection(url), server_hostname="127.0.0.1").close()
    except ssl.SSLCertVerificationError:
        return False
    return True


@pytest.fixture(params=["TLS", "prior knowledge"])
def http2_transport(request, gateway):
    gateway.configure(HIGH_LIMITS, tls=issue_certificate(gateway)[0] if request.param == "TLS" else None)


def test_one_certificate_serves_both_listeners_and_plain_http_is_rejected(gateway, provider, api, stream):
    tls_settings, authority = issue_certificate(gateway)
    assert get_status_and_guard(gateway.start(tls=tls_settings).create_key().call(api, stream=stream)) == OK
    assert gateway.get_spent() == provider.billed_nanos
    for url in (gateway.url, gateway.admin_url):
        assert is_trusted(url, authority)
        with pytest.raises(httpx.TransportError):
            gateway.http.get(url.replace("https", "http") + "/healthz")


def test_admin_listener_can_use_separate_certificate_or_none(gateway):
    (tls_settings, authority) = issue_certificate(gateway)
    (admin_tls_settings, admin_authority) = issue_certificate(gateway, "admin")
    gateway.start(tls=tls_settings, admin_tls=admin_tls_settings)
    assert [
        is_trusted(gateway.admin_url, candidate_authority) for candidate_authority in (authority, admin_authority)
    ] == [False, True]
    gateway.restart(admin_tls=False)
    assert [url.partition(":")[0] for url in (gateway.url, gateway.admin_url)] == ["https", "http"]


def test_cli_reaches_gateway_regardless_of_certificate_hostname(gateway):
    gateway.start(tls=issue_certificate(gateway, host="gateway.example.test")[0])
    caller = gateway.create_caller(gateway.run_cli("keys", "create", "app").stdout.strip())
    assert get_status_and_guard(caller.call(CHAT)) == OK
    gateway.run_cli("backup", "copy.sqlite")
    gateway.run_cli("freeze", "--all")
    assert get_status_and_guard(caller.call(CHAT)) == (403, "frozen")


def test_cli_works_between_certificate_renewal_and_reload(gateway):
    caller = gateway.start(tls=issue_certificate(gateway)[0]).create_key()
    issue_certificate(gateway)
    gateway.run_cli("freeze", "--all")
    assert get_status_and_guard(caller.call(CHAT)) == (403, "frozen")


def test_reload_loads_new_certificate_and_keeps_stream_open(gateway, provider):
    provider.enqueue_script(gate=(gate := provider.create_gate()), gate_after=2)
    response = gateway.start(tls=issue_certificate(gateway)[0]).create_key().open_stream(CHAT)
    _, new_authority = issue_certificate(gateway)
    assert not is_trusted(gateway.url, new_authority)
    assert reload_settings(gateway) == RELOAD_SUCCEEDED
    assert is_trusted(gateway.url, new_authority) and is_trusted(gateway.admin_url, new_authority)
    gate.open()
    assert CHAT.extract_streamed_text(read_events(response)) == OUTPUT_WORD * 5
    assert "app" in gateway.run_cli("keys", "list").stdout


def test_mismatched_certificate_and_key_keep_old_certificate_active(gateway):
    tls_settings, authority = issue_certificate(gateway)
    gateway.start(tls=tls_settings)
    issue_certificate(gateway, "next")
    (gateway.directory / "next.crt").rename(gateway.directory / tls_settings["certificate"])
    log_message = reload_settings(gateway)
    assert log_message.startswith(RELOAD_FAILED) and "does not match the private key" in log_message
    assert is_trusted(gateway.url, authority)


@pytest.mark.parametrize(
    ("changes", "expected_error"),
    [
        ({"certificate": "missing.crt"}, "cannot read missing.crt"),
        ({"certificate": "tls.key"}, "has no PEM certificate"),
        ({"key": "tls.crt"}, "cannot read a PEM private key"),
    ],
)
def test_invalid_tls_files_prevent_startup(gateway, changes, expected_error):
    result = gateway.configure(tls=issue_certificate(gateway)[0] | changes).run_cli("serve", check=False)
    assert result.returncode == 1
    assert expected_error in result.stderr
    assert not any(secret in result.stderr for secret in gateway.secrets)


def test_http2_connection_multiplexes_concurrent_calls(gateway, provider, http2_transport, stream):
    provider.set_script(gate=(gate := provider.create_gate()))
    with Http2Caller(gateway.start().create_key()) as caller:
        stream_ids = [caller.send(stream=stream) for _ in range(10)]
        gate.wait_for(10)
        gate.open()
        assert caller.wait_for_statuses(stream_ids) == [200] * 10
        assert {caller.bodies[stream_id].count(OUTPUT_WORD.encode()) for stream_id in stream_ids} == {5}
    assert gateway.get_spent() == provider.billed_nanos


def test_http2_connection_allows_at_most_100_streams(gateway, provider, http2_transport):
    provider.set_script(gate=(gate := provider.create_gate()))
    with Http2Caller(gateway.start().create_key()) as caller:
        # Send before reading the server's SETTINGS, because h2 would then enforce the limit itself.
        stream_ids = [caller.send() for _ in range(103)]
        assert caller.wait_for_statuses(stream_ids[100:]) == [0] * 3
        assert set(caller.errors.values()) == {ErrorCodes.REFUSED_STREAM}
        gate.open()
        assert caller.wait_for_statuses(stream_ids[:100]) == [200] * 100
    assert len(provider.requests) == 100


def test_reset_stream_leaves_queue_at_no_cost(gateway, provider, http2_transport):
    provider.enqueue_script(gate=(gate := provider.create_gate()))
    with Http2Caller(gateway.start(upstreams={"openai": {"concurrency": 1}}).create_key()) as caller:
        first_stream_id = caller.send()
        gate.wait_for()
        second_stream_id = caller.send()
        wait_for_queue(gateway, 1)
        caller.h2.reset_stream(second_stream_id)
        caller.flush()
        wait_for_queue(gateway, 0)
        gate.open()
        assert caller.wait_for_statuses([first_stream_id]) == [200]
    wait_until(lambda: gateway.get_held() == 0)
    assert (len(provider.requests), gateway.get_spent()) == (1, provider.billed_nanos)


def test_idle_http2_connection_does_not_delay_shutdown(gateway, http2_transport):
    with Http2Caller(gateway.start().create_key()) as caller:
        assert caller.wait_for_statuses([caller.send()]) == [200]
        gateway.process.terminate()
        assert gateway.process.wait(WAIT_TIMEOUT_SECONDS / 2) == 0
