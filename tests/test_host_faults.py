"""Faults of the gateway's host: a stalled disk, a killed backup and a wrong clock."""

import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from detection import configure_ten_cent_calls, send_calls
from harness import CHAT, get_status_and_guard, wait_until
from harness.gateway import BINARY
from operations import OK, get_status

pytest_plugins = ["detection.fixtures"]
requires_strace = pytest.mark.skipif(not shutil.which("strace"), reason="strace is not installed")


def get_readiness(gateway):
    return gateway.http.get(gateway.url + "/readyz").status_code


@contextmanager
def stall_syncs(gateway):
    """Blocks every sync of the gateway's process until the context exits."""
    options = "-f -o /dev/null -e trace=fsync,fdatasync -e inject=fsync,fdatasync:delay_enter=600s"
    command = ["strace", *options.split(), "-p", str(gateway.process.pid)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as tracer:
        try:
            if "attached" not in (message := tracer.stderr.readline()):
                pytest.skip(f"strace cannot attach: {message}")
            yield
        finally:
            tracer.kill()


@requires_strace
def test_stalled_disk_refuses_calls_and_voids_their_holds(gateway, provider):
    caller = gateway.start().create_key()
    with stall_syncs(gateway):
        # The first call waits for the stalled sync, and the second is refused without waiting.
        assert [get_status_and_guard(caller.call(CHAT)) for _ in range(2)] == [(503, "store")] * 2
        assert get_readiness(gateway) == 503
        assert "did not complete" in get_status(gateway)["store_fault"]
        assert gateway.call_admin_api("POST", "/admin/keys", json={"name": "refused"}).status_code == 503
    wait_until(lambda: get_readiness(gateway) == 200)
    assert (provider.requests, gateway.get_spent(), gateway.get_held()) == ([], 0, 0)
    assert get_status_and_guard(caller.call(CHAT)) == OK
    gateway.create_key("refused")

    gateway.kill()
    assert (gateway.start().get_spent(), gateway.get_held()) == (provider.billed_nanos, 0)


@pytest.mark.skipif(sys.platform != "linux", reason="needs O_TMPFILE")
def test_killed_backup_command_leaves_no_file(gateway, tmp_path):
    (output_directory := tmp_path / "backups").mkdir()
    # A stopped gateway never responds, so the command waits with its output file open.
    gateway.start().process.send_signal(signal.SIGSTOP)
    command = [BINARY, "backup", output_directory / "copy.sqlite"]
    with subprocess.Popen(command, cwd=gateway.directory, env=gateway.env) as process:

        def has_output_file():
            descriptors = Path(f"/proc/{process.pid}/fd").iterdir()
            return any(descriptor.resolve().parent == output_directory for descriptor in descriptors)

        try:
            wait_until(has_output_file)
        finally:
            process.kill()
    assert list(output_directory.iterdir()) == []


def test_start_deletes_partial_copies_and_keeps_operator_files(gateway):
    gateway.start().kill()
    partial_copies = ["backup-a1B2c3/copy", "backup-a1B2c3/copy-journal", "restoring.sqlite"]
    operator_files = ["backup-203003/books.sqlite", "backup-weekly-1/copy", "backup-latest"]
    for name in partial_copies + operator_files:
        (gateway.data_dir / name).parent.mkdir(exist_ok=True)
        (gateway.data_dir / name).touch()
    gateway.start()
    names = ["backup-a1B2c3", *partial_copies, *operator_files]
    assert [name for name in names if (gateway.data_dir / name).exists()] == operator_files


def test_webhook_timestamp_follows_system_clock_after_it_was_ahead(gateway, provider, clock, receiver):
    caller = configure_ten_cent_calls(gateway, provider).start({"spend": {"total": 0.12}}).create_key()
    clock.advance(days=365)
    assert get_readiness(gateway) == 200
    clock.advance(days=-365)
    send_calls(caller, 1)
    [message] = receiver.wait_for(1)
    assert (message.is_signed, int(message.headers["webhook-timestamp"])) == (True, clock.now.timestamp())
