"""No client or provider can use more than a bounded share of the gateway's memory, connections and CPU time."""

import json
import os
import select
import signal
import socket
import subprocess
from contextlib import ExitStack, suppress
from functools import partial
from http.client import HTTPResponse

import pytest

import raw_http
from harness import CHAT, WAIT_TIMEOUT_SECONDS, get_status_and_guard, read_events, wait_until
from harness.gateway import ADDRESS_PATTERN, BINARY
from harness.model_output import OUTPUT_WORD, encode_sse
from http2_caller import Http2Caller, open_connection
from operations import HIGH_LIMITS, OK, get_error_message, get_status

MIB = 1 << 20
HEALTH_REQUEST = b"GET /healthz HTTP/1.1\r\nhost: gateway\r\n\r\n"


def wait_until_closed(connection):
    """Reads and discards data until the peer closes `connection`."""
    with suppress(ConnectionError):
        while connection.recv(1 << 16):
            pass
    return True


def is_readable(connection, timeout_seconds):
    return bool(select.select([connection], [], [], timeout_seconds)[0])


def build_large_body(size_bytes):
    return json.dumps(CHAT.build_request("word " * (size_bytes // 5))).encode()


def test_header_timeout_closes_stalled_connections_but_not_idle_keepalive(gateway):
    gateway.start()
    with ExitStack() as stack:
        partial_requests = [b"", HEALTH_REQUEST[:20], b"PRI * HTTP/2.0\r\n"]
        stalled_connections = [stack.enter_context(open_connection(gateway.url)) for _ in partial_requests]
        for connection, partial_request in zip(stalled_connections, partial_requests, strict=True):
            connection.sendall(partial_request)
        idle_connection = stack.enter_context(open_connection(gateway.url))
        idle_connection.sendall(HEALTH_REQUEST)
        assert idle_connection.recv(1 << 16).startswith(b"HTTP/1.1 200")
        stalled_connections.append(stack.enter_context(open_connection(gateway.admin_url)))
        assert get_status_and_guard(gateway.create_key().call(CHAT)) == OK
        assert all(map(wait_until_closed, stalled_connections))
        idle_connection.sendall(HEALTH_REQUEST)
        assert idle_connection.recv(1 << 16).startswith(b"HTTP/1.1 200")


def test_oversized_headers_are_refused(gateway):
    with raw_http.send_partial_request(gateway.start().create_key(), CHAT, {"x-padding": "x" * 70_000}) as connection:
        assert raw_http.read_status_and_guard(connection)[0] == 431


def test_refusal_before_body_does_not_lose_next_request_on_connection(gateway):
    unknown_caller = gateway.start().create_caller("not-a-known-key")
    with (
        raw_http.send_partial_request(unknown_caller, CHAT, {"content-length": 2}) as connection,
        HTTPResponse(connection) as refusal,
    ):
        # Simulate a client that sends the body separately from the headers, after a short delay.
        is_readable(connection, timeout_seconds=1)
        connection.sendall(b"{}")
        refusal.begin()
        assert (refusal.status, bool(refusal.read())) == (401, True)
        if not refusal.will_close:
            connection.sendall(HEALTH_REQUEST)
            assert raw_http.read_status_and_guard(connection) == OK


@pytest.mark.parametrize(
    "initial_bytes", [b"", HEALTH_REQUEST[:20], HEALTH_REQUEST, HEALTH_REQUEST + HEALTH_REQUEST[:20]], ids=range(4)
)
def test_connection_limit_evicts_idle_connections_but_not_streams(gateway, provider, initial_bytes):
    provider.enqueue_script(gate=(gate := provider.create_gate()), gate_after=2)
    caller = gateway.start(connections=4).create_key()
    open_stream = caller.open_stream(CHAT)
    with ExitStack() as stack:
        idle_connections = [stack.enter_context(open_connection(gateway.url)) for _ in range(6)]
        for connection in idle_connections:
            connection.sendall(initial_bytes)
        with raw_http.send_request(caller, CHAT) as connection:
            # This is well below the timeout of the idle connections.
            assert is_readable(connection, timeout_seconds=8)
            assert raw_http.read_status_and_guard(connection) == OK
    gate.open()
    assert CHAT.extract_streamed_text(read_events(open_stream)) == OUTPUT_WORD * 5


def test_new_connection_at_limit_waits_for_call_to_end(gateway, provider):
    provider.set_script(gate=(gate := provider.create_gate()))
    caller = gateway.start(HIGH_LIMITS, connections=2).create_key()
    with raw_http.send_request(caller, CHAT), raw_http.send_request(caller, CHAT):
        gate.wait_for(2)
        with raw_http.send_request(caller, CHAT) as third_connection:
            assert (is_readable(third_connection, timeout_seconds=0.3), gate.arrival_count, gateway.get_spent()) == (
                False,
                2,
                0,
            )
            gate.open()
            assert raw_http.read_status_and_guard(third_connection) == OK


def test_connection_limit_evicts_unauthenticated_http2_client_that_does_not_read(gateway):
    caller = gateway.start(connections=1).create_key()
    with Http2Caller(gateway.create_caller("not-a-known-key"), window_size=0) as unknown_caller:
        stream_id = unknown_caller.send()
        unknown_caller.read_until(lambda: stream_id in unknown_caller.headers)
        with raw_http.send_request(caller, CHAT) as connection:
            assert is_readable(connection, timeout_seconds=WAIT_TIMEOUT_SECONDS / 2)
            assert raw_http.read_status_and_guard(connection) == OK


def test_stalled_bodies_block_only_their_key(gateway):
    caller = gateway.start().create_key()
    with ExitStack() as stack:
        stalled_connections = [
            stack.enter_context(raw_http.send_partial_request(caller, CHAT, {"content-length": 99}, b"{"))
            for _ in range(17)
        ]
        [refused_connection] = select.select(stalled_connections, [], [], WAIT_TIMEOUT_SECONDS)[0]
        assert raw_http.read_status_and_guard(refused_connection) == (429, "concurrency")
        assert get_status_and_guard(gateway.create_key("other").call(CHAT)) == OK
    wait_until(lambda: get_status_and_guard(caller.call(CHAT)) == OK)


def test_full_buffers_shed_large_bodies_but_not_small_ones(gateway):
    caller = gateway.start(buffered_bytes="3MiB").create_key(policy="agent")
    send_incomplete_body = partial(
        raw_http.send_partial_request, caller, CHAT, {"content-length": 2 * MIB + 1}, b"x" * 2 * MIB
    )
    with send_incomplete_body() as first_connection, send_incomplete_body() as second_connection:
        assert raw_http.read_status_and_guard(
            select.select([first_connection, second_connection], [], [], WAIT_TIMEOUT_SECONDS)[0][0]
        ) == (503, "queue")
        assert get_status_and_guard(caller.call(CHAT)) == OK
    # Buffer capacity is free again, so the body is read and then rejected as invalid JSON.
    wait_until(lambda: get_status_and_guard(caller.post(CHAT, b"x" * 2 * MIB)) == (400, "request"))


def test_body_larger_than_buffer_capacity_is_not_retryable(gateway):
    response = gateway.start(buffered_bytes="1MiB").create_key(policy="agent").post(CHAT, build_large_body(2 * MIB))
    assert (response.status_code, response.headers.get("x-should-retry")) == (413, "false")


def test_oversized_response_is_dropped_and_charged_upper_bound(gateway, provider):
    provider.enqueue_script(raw_body=[b" " * MIB] * 65, headers={"content-type": "application/json"})
    response = gateway.start().create_key().call(CHAT)
    assert (get_status_and_guard(response), "64 MiB" in get_error_message(response)) == ((502, "upstream"), True)
    assert gateway.get_spent() >= provider.billed_nanos > 0


def test_oversized_event_ends_stream_and_is_charged_upper_bound(gateway, provider):
    provider.enqueue_script(raw_body=[encode_sse({"choices": []}), b"data: ", *[b"x" * MIB] * 17])
    response = gateway.start().create_key().call(CHAT, stream=True)
    assert "16 MiB" in read_events(response)[-1]["error"]["message"]
    assert gateway.get_spent() >= provider.billed_nanos > 0


def test_slow_reader_backpressures_only_its_stream(gateway, provider):
    padded_event = encode_sse({"choices": [], "padding": "x" * (MIB // 4)})
    provider.enqueue_script(
        raw_body=[padded_event] * 400, gate=(final_event_gate := provider.create_gate()), gate_after=400
    )
    caller = gateway.start(HIGH_LIMITS | {"timeout": "3s"}).create_key()
    with raw_http.send_request(caller, CHAT, stream=True) as unread_connection:
        assert unread_connection.recv(1, socket.MSG_PEEK)
        assert [get_status_and_guard(caller.call(CHAT, stream=True)) for _ in range(4)] == [OK] * 4
        assert gateway.wait_until_settled().list_calls()[0]["outcome"] == "timeout"
        # The provider never reached its last event, so the gateway did not buffer the stream.
        assert final_event_gate.arrival_count == 0
    assert gateway.get_spent() >= provider.billed_nanos


def test_small_calls_are_served_while_large_input_is_tokenized(gateway, run_in_background):
    small_caller = gateway.start(
        HIGH_LIMITS, policies={"big": {"extends": "agent", "input_tokens": 150_000}}
    ).create_key()
    large_caller = gateway.create_key("big", policy="big")
    # Tokenizing one input can take less time than one small call on a slow disk, so send several.
    input_count = 8

    def send_large_inputs():
        return {get_status_and_guard(large_caller.call(CHAT, os.urandom(MIB // 2).hex())) for _ in range(input_count)}

    # Connections are assigned to event loops round-robin, so each loop gets one of these.
    large_calls = [run_in_background(send_large_inputs) for _ in range(min(os.cpu_count(), 8))]
    served_count = 0
    while not any(call.done() for call in large_calls):
        served_count += small_caller.call(CHAT).is_success
    assert {result for call in large_calls for result in call.result()} == {(400, "input_tokens")}
    assert served_count >= 5 * input_count


def test_repeated_auth_failures_throttle_address_but_not_valid_keys(gateway):
    caller = gateway.start().create_key()
    invalid_key_request = b"GET /spendstop/me HTTP/1.1\r\nhost: gateway\r\nauthorization: Bearer a-guess\r\n\r\n"
    with open_connection(gateway.url) as connection:
        connection.sendall(invalid_key_request * 1000)
        received_bytes = b""
        while b"HTTP/1.1 429" not in received_bytes:
            received_bytes += connection.recv(1 << 16)
        assert received_bytes.count(b"HTTP/1.1 401") >= 100
        assert get_status_and_guard(caller.call(CHAT)) == OK
    assert len(gateway.list_calls()) == 1
    assert "a-guess" not in gateway.output


def test_unread_log_pipe_blocks_neither_calls_nor_shutdown(gateway, provider):
    pipe_options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    gateway.process = subprocess.Popen([BINARY, "serve"], cwd=gateway.directory, env=gateway.env, **pipe_options)
    with gateway.process.stdout as log:
        gateway.url, gateway.admin_url = ADDRESS_PATTERN.search(log.readline() + log.readline()).groups()
        caller = gateway.create_key()
        # Each of these policies logs a line. Together the lines exceed the pipe and the gateway's log buffer.
        gateway.configure(policies={f"trial-{index}": {"mode": "watch"} for index in range(2500)})
        gateway.process.send_signal(signal.SIGHUP)
        wait_until(lambda: len(get_status(gateway)["policies"]) > 2500)
        provider.enqueue_script(status=401)
        assert [get_status_and_guard(caller.call(CHAT)) for _ in range(2)] == [(502, "upstream"), OK]
        gateway.process.terminate()
        assert gateway.process.wait(WAIT_TIMEOUT_SECONDS / 2) == 0
