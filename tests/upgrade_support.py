"""Saves and loads the stores in `fixtures/format-v1`. Used by `test_upgrade.py` and by the script that generates them.

The stores were written in the year 2200, and are always opened at `UPGRADE_TIME`, so nothing in them ever expires. A
SQLite gateway takes that time from the fake clock. A shared store takes it from the `now` field of its `meta` hash,
because its time never goes backwards. There it advances at half speed, since the server's clock is behind it.
"""

import base64
import gzip
import json
import tarfile
import tomllib
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cluster.server import KEY_PREFIX
from detection import generate_text
from harness import wait_until

FIXTURE_DIRECTORY = Path(__file__).parent / "fixtures/format-v1"
# The time of the last write to each store.
CRASH_TIME = datetime(2200, 3, 5, 2, 45, tzinfo=UTC)
# By this time the crashed node counts as dead, and its last calls are still in the one-minute windows.
UPGRADE_TIME = CRASH_TIME + timedelta(seconds=20)

# Its input is free, and 100 output tokens cost $0.10.
COSTLY_MODEL = "gpt-costly"
JOBS_MODEL = "gpt-jobs"
FINGERPRINTED_TEXT = generate_text("fingerprinted")
REASONING = {"context": "current_turn"}
SESSION_HEADERS = {"x-spendstop-run": "nightly"}
BACKGROUND_RESPONSE_PATH = "/v1/responses/resp_background"
OPENAI_BATCH_PATH = "/v1/batches/batch_openai"
ANTHROPIC_BATCH_PATH = "/v1/messages/batches/batch_anthropic"

REPORT_PATHS = [
    *(f"usage?by={group_by}" for group_by in ("key", "tenant", "user", "run", "model", "upstream")),
    *("keys", "tenants", "deployment/control", "budgets?limit=100", "days", "guards"),
    *("calls", "runs", "alerts", "alerts?open=true", "audit"),
]
# These are computed from the current time, which advances on a shared store.
TIME_DEPENDENT_FIELDS = {"runs_out"}


class StoreEnvironment:
    """A gateway, not yet started, with the fixtures' settings. It uses SQLite if `server` is None."""

    def __init__(self, gateway, clock, stub, server):
        self.gateway = gateway
        self.server = server
        self._clock = clock
        gateway.configure(upstreams=None, models=None, store=server and server.url)
        gateway.configure(**tomllib.loads((FIXTURE_DIRECTORY / "spendstop.toml").read_text()))
        urls = {"openai": f"{gateway.provider_url}/v1", "openai-jobs": f"{stub.url}/v1", "anthropic-jobs": stub.url}
        gateway.configure(upstreams={name: {"url": url} for name, url in urls.items()})
        stub.add_route(f"GET {BACKGROUND_RESPONSE_PATH}", {"id": "resp_background", "status": "queued"})
        stub.add_route(f"GET {OPENAI_BATCH_PATH}", {"id": "batch_openai", "status": "in_progress"})
        stub.add_route(f"GET {ANTHROPIC_BATCH_PATH}", {"id": "batch_anthropic", "processing_status": "in_progress"})

    def start_at(self, time):
        """Starts or restarts the gateway at `time`. A gateway passes its calls to the detectors when it stops."""
        if self.gateway.process:
            self.gateway.stop()
        self.set_time(time)
        return self.gateway.start()

    def set_time(self, time):
        self._clock.now = time
        self._clock.advance()
        if self.server:
            self.server.client.hset(f"{KEY_PREFIX}meta", "now", round(time.timestamp() * 1000))
            self.server.client.hdel(f"{KEY_PREFIX}meta", "clock")

    def save(self, directory):
        """Writes the data directory, and the shared store if there is one, to `directory`."""
        directory.mkdir(exist_ok=True)
        with tarfile.open(directory / "data.tar.gz", "w:gz") as archive:
            for path in sorted(self.gateway.data_dir.iterdir()):
                # The CLI would connect to this address, whose port could then belong to another program.
                if path.name != "admin-address":
                    archive.add(path, path.name)
        if self.server:
            entries = [dump_key(self.server.client, key) for key in sorted(self.server.client.scan_iter())]
            (directory / "keys.json.gz").write_bytes(gzip.compress(json.dumps(entries).encode(), mtime=0))

    def load(self, directory):
        with tarfile.open(directory / "data.tar.gz") as archive:
            archive.extractall(self.gateway.data_dir, filter="data")
        if self.server:
            for entry in json.loads(gzip.decompress((directory / "keys.json.gz").read_bytes())):
                restore_key(self.server.client, entry)

    def start_and_recover(self):
        """Starts the gateway at `UPGRADE_TIME`, and waits until it has charged the call that the crash interrupted."""
        gateway = self.start_at(UPGRADE_TIME)
        wait_until(lambda: gateway.list_calls(outcome="gateway_died"))
        return gateway


def dump_key(client, key):
    """Returns the commands that recreate `key`. Unlike the output of DUMP, they work on every server version."""
    match key_type := client.type(key).decode():
        case "string":
            commands = [("SET", [client.get(key)])]
        case "list":
            commands = [("RPUSH", client.lrange(key, 0, -1))]
        case "hash":
            commands = [("HSET", flatten_pairs(client.hgetall(key).items()))]
        case "zset":
            members = client.zrange(key, 0, -1, withscores=True, score_cast_func=bytes)
            commands = [("ZADD", flatten_pairs((score, member) for member, score in members))]
        case "stream":
            commands = [("XADD", [entry_id, *flatten_pairs(fields.items())]) for entry_id, fields in client.xrange(key)]
        case _:
            raise ValueError(f"key {key} has the unsupported type {key_type}")
    if (ttl_ms := client.pttl(key)) > 0:
        commands.append(("PEXPIRE", [str(ttl_ms).encode()]))
    return {
        "key": key.decode(),
        "commands": [
            {"name": name, "arguments_base64": [base64.b64encode(argument).decode() for argument in arguments]}
            for name, arguments in commands
        ],
    }


def restore_key(client, entry):
    for command in entry["commands"]:
        client.execute_command(command["name"], entry["key"], *map(base64.b64decode, command["arguments_base64"]))


def flatten_pairs(pairs):
    return [item for pair in pairs for item in pair]


def fetch_reports(gateway):
    """Returns the admin API's reports by path, without `TIME_DEPENDENT_FIELDS`."""

    def fetch_report(path):
        response = gateway.call_admin_api("GET", f"/admin/{path}").raise_for_status()
        return response.json(object_hook=remove_time_dependent_fields)

    reports = {path: fetch_report(path) for path in REPORT_PATHS}
    search_response = gateway.call_admin_api("POST", "/admin/provenance", json={"text": FINGERPRINTED_TEXT})
    return reports | {"provenance": search_response.raise_for_status().json()}


def remove_time_dependent_fields(json_object):
    return {name: value for name, value in json_object.items() if name not in TIME_DEPENDENT_FIELDS}
