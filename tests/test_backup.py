"""Backups are consistent snapshots that can be restored. A corrupt database is rejected and never replaced."""

import shutil
import sqlite3
import stat
import threading
from contextlib import closing

import pytest

from harness import CHAT, get_status_and_guard, to_nanos, wait_until
from operations import HIGH_LIMITS, OK

PAGE_BYTES = 4096


@pytest.fixture
def backup_path(tmp_path):
    return tmp_path / "copy.sqlite"


def list_file_names(directory):
    return sorted(file.name for file in directory.iterdir())


def stop_and_checkpoint(gateway):
    """Stops the gateway, checkpoints its write-ahead log, and returns the database's path."""
    gateway.stop()
    with closing(sqlite3.connect(database_path := gateway.data_dir / "books.sqlite")) as database:
        database.execute("PRAGMA wal_checkpoint(TRUNCATE)")
    return database_path


def test_backup_under_traffic_drops_no_call_and_includes_earlier_charges(
    gateway, new_gateway, provider, run_in_background, backup_path
):
    caller = gateway.start(HIGH_LIMITS | {"spend": {"total": 1000}}).create_key()
    stop_event = threading.Event()

    def call_until_stopped():
        while not stop_event.is_set():
            assert get_status_and_guard(caller.call(CHAT)) == OK

    futures = [run_in_background(call_until_stopped) for _ in range(4)]
    wait_until(lambda: len(provider.requests) > 20)
    billed_before = provider.billed_nanos
    gateway.run_cli("backup", backup_path)
    stop_event.set()
    assert [future.result() for future in futures] == [None] * 4
    assert stat.S_IMODE(backup_path.stat().st_mode) == 0o600
    assert not list(gateway.data_dir.glob("backup-*"))

    restored_gateway = new_gateway().configure(HIGH_LIMITS | {"spend": {"total": 1000}})
    restored_gateway.run_cli("restore", backup_path)
    spent_nanos = restored_gateway.start().get_spent()
    assert billed_before <= spent_nanos == sum(to_nanos(call["cost_usd"]) for call in restored_gateway.list_calls())
    assert restored_gateway.get_held() == 0
    remaining_nanos = to_nanos(
        restored_gateway.create_caller(caller.key).call(CHAT).headers["x-spendstop-remaining-usd"]
    )
    assert remaining_nanos == to_nanos(1000) - spent_nanos - provider.requests[-1].cost_nanos


def test_call_in_flight_at_backup_is_restored_as_its_hold(gateway, provider, backup_path):
    provider.enqueue_script(output=1024, gate=provider.create_gate(), gate_after=2)
    response = gateway.start().create_key().open_stream(CHAT)
    gateway.run_cli("backup", backup_path)
    gateway.kill()
    gateway.run_cli("restore", backup_path)
    assert gateway.start().get_spent() == to_nanos(response.headers["x-spendstop-held-usd"]) >= provider.billed_nanos


def test_restore_recovers_keys_and_controls_and_keeps_replaced_database(gateway, provider, backup_path):
    backed_up_caller = gateway.start().create_key()
    backed_up_caller.call(CHAT)
    gateway.run_cli("freeze", "--key", "app")
    gateway.stop()
    gateway.run_cli("backup", backup_path)
    later_caller = gateway.start().create_key("late")
    later_caller.call(CHAT)
    assert gateway.get_spent() == provider.billed_nanos
    gateway.kill()

    output = gateway.run_cli("restore", backup_path).stdout
    gateway.start()
    assert gateway.get_spent() == provider.requests[0].cost_nanos
    assert [get_status_and_guard(caller.call(CHAT)) for caller in (backed_up_caller, later_caller)] == [
        (403, "frozen"),
        (401, "auth"),
    ]

    [replaced_path] = gateway.data_dir.glob("replaced-*.sqlite")
    assert str(replaced_path) in output
    gateway.stop()
    gateway.run_cli("restore", replaced_path)
    assert gateway.start().get_spent() == provider.billed_nanos


def test_restore_warns_that_later_revocations_are_undone(gateway, backup_path):
    gateway.start().create_key()
    gateway.run_cli("backup", backup_path)
    gateway.run_cli("keys", "revoke", "app")
    gateway.stop()
    assert "revoked" in gateway.run_cli("restore", backup_path).stdout


def test_backup_fails_for_existing_file_or_missing_directory(gateway, tmp_path, backup_path):
    gateway.start()
    backup_path.write_text("precious")
    for file in (backup_path, tmp_path / "missing" / "copy"):
        result = gateway.run_cli("backup", file, check=False)
        assert (result.returncode, str(file) in result.stderr) == (1, True)
    assert backup_path.read_text() == "precious"


def test_backup_fails_without_database(gateway, backup_path):
    assert gateway.run_cli("backup", backup_path, check=False).returncode == 1
    assert not backup_path.exists()


def test_restore_fails_while_gateway_is_running(gateway, backup_path):
    caller = gateway.start().create_key()
    gateway.run_cli("backup", backup_path)
    assert "stop the gateway first" in gateway.run_cli("restore", backup_path, check=False).stderr
    assert get_status_and_guard(caller.call(CHAT)) == OK


def test_restore_rejects_invalid_backup_file(gateway, provider, backup_path):
    gateway.start().create_key().call(CHAT)
    gateway.run_cli("backup", backup_path)
    gateway.stop()
    original_bytes = backup_path.read_bytes()
    original_file_names = list_file_names(gateway.data_dir)
    with closing(sqlite3.connect(unrelated_database_path := backup_path.with_name("other.sqlite"))) as database:
        database.execute("CREATE TABLE other (thing)")
    newer_version_bytes = original_bytes[:60] + (99).to_bytes(4) + original_bytes[64:]
    for content in [
        b"",
        b"text",
        original_bytes[:-PAGE_BYTES],
        original_bytes[:-PAGE_BYTES] + b"\xff" * PAGE_BYTES,
        unrelated_database_path.read_bytes(),
        newer_version_bytes,
    ]:
        backup_path.write_bytes(content)
        result = gateway.run_cli("restore", backup_path, check=False)
        assert (result.returncode, str(backup_path) in result.stderr) == (1, True), result.stderr
    assert list_file_names(gateway.data_dir) == original_file_names
    assert gateway.start().get_spent() == provider.billed_nanos


def test_corrupt_database_is_left_unchanged_until_restore(gateway, provider, backup_path):
    gateway.start().create_key().call(CHAT)
    gateway.run_cli("backup", backup_path)
    database_path = stop_and_checkpoint(gateway)
    database_path.write_bytes(corrupt_bytes := database_path.read_bytes()[: 2 * PAGE_BYTES])
    for command in (["serve"], ["usage"], ["keys", "create", "new"]):
        result = gateway.run_cli(*command, check=False)
        assert (result.returncode, str(database_path) in result.stderr, "spendstop restore" in result.stderr) == (
            1,
            True,
            True,
        )
    assert database_path.read_bytes() == corrupt_bytes
    gateway.run_cli("restore", backup_path)
    assert gateway.start().get_spent() == provider.billed_nanos


def test_corrupt_page_prevents_startup_or_has_no_effect(gateway, provider):
    provider.set_script(output=1000)
    exhausted_caller = gateway.start({"spend": {"total": 0.018}}).create_key()
    frozen_caller = gateway.create_key("frozen")
    exhausted_caller.call(CHAT)
    gateway.run_cli("freeze", "--key", "frozen")
    original_bytes = (database_path := stop_and_checkpoint(gateway)).read_bytes()
    for offset in range(0, len(original_bytes), PAGE_BYTES):
        for file in gateway.data_dir.glob("books.sqlite*"):
            file.unlink()
        database_path.write_bytes(original_bytes[:offset] + bytes(PAGE_BYTES) + original_bytes[offset + PAGE_BYTES :])
        try:
            gateway.start()
        except AssertionError:
            assert str(database_path) in gateway.output.splitlines()[-1], offset // PAGE_BYTES
        else:
            assert [caller.call(CHAT).is_error for caller in (exhausted_caller, frozen_caller)] == [True, True], (
                offset // PAGE_BYTES
            )
            gateway.kill()
    assert len(provider.requests) == 1


def test_clean_shutdown_leaves_complete_database_in_one_file(gateway, new_gateway, provider):
    gateway.start().create_key().call(CHAT)
    gateway.stop()
    (restored_gateway := new_gateway()).data_dir.mkdir()
    shutil.copy(gateway.data_dir / "books.sqlite", restored_gateway.data_dir)
    assert restored_gateway.start().get_spent() == provider.billed_nanos


def test_rejects_database_with_missing_write_ahead_log(gateway, provider):
    """This happens when only `books.sqlite` is copied from a gateway that crashed."""
    caller = gateway.start().create_key()
    stop_and_checkpoint(gateway)
    gateway.start()
    caller.call(CHAT)
    gateway.kill()
    for file in gateway.data_dir.glob("books.sqlite-*"):
        file.unlink()
    result = gateway.run_cli("usage", "--json", check=False)
    assert result.returncode == 1, result.stdout
    assert str(gateway.data_dir / "books.sqlite") in result.stderr
