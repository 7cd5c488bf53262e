"""Store servers: standalone, replicated with a sentinel, or in cluster mode."""

import contextlib
import itertools
import random
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from harness import WAIT_TIMEOUT_SECONDS, wait_until
from harness.gateway import ROOT

DURABLE_SETTINGS = {"appendonly": "yes", "appendfsync": "always", "save": '""', "repl-diskless-sync-delay": 0}
KEY_PREFIX = "{spendstop}:"
SENTINEL_SERVICE = "ledger"


def find_server_binary():
    directories = None, ROOT / "target/store-server/bin"
    candidates = [
        shutil.which(name, path=directory) for directory in directories for name in ("valkey-server", "redis-server")
    ]
    assert any(candidates), "valkey-server or redis-server is missing: tests/run installs one"
    return next(filter(None, candidates))


def reserve_port():
    """Returns a port that stays reserved before its server starts, and while the server is down.

    The port is below the ephemeral range. Binding the UDP port of the same number excludes other test processes.
    """
    while True:
        port = random.SystemRandom().randrange(12_000, 26_000)
        with contextlib.suppress(OSError), socket.socket(type=socket.SOCK_DGRAM) as udp_socket:
            udp_socket.bind(("127.0.0.1", port))
            socket.create_server(("127.0.0.1", port)).close()
            # The detached socket stays open until this process exits.
            udp_socket.detach()
            return port


class StoreServer:
    """A store server. Its `client` uses a Unix socket, which bypasses TLS and any relay."""

    def __init__(self, directory, settings, flags=()):
        self.directory = directory
        self.port = reserve_port()
        self._flags = flags
        # The length of a Unix socket's path is limited, so use a short temporary directory.
        self._socket_directory = tempfile.TemporaryDirectory()
        path = str(Path(self._socket_directory.name, "socket"))
        listener = {"port": 0, "tls-port": self.port} if "tls-cert-file" in settings else {"port": self.port}
        settings = {"bind": "127.0.0.1", "unixsocket": path, "dir": f'"{directory}"', **listener, **settings}
        directory.mkdir()
        (directory / "server.conf").write_text("".join(f"{name} {value}\n" for name, value in settings.items()))
        self.address = f"127.0.0.1:{self.port}"
        self.url = f"redis://127.0.0.1:{self.port}"
        self.client = redis.Redis(
            unix_socket_path=path,
            password=settings.get("requirepass"),
            socket_timeout=WAIT_TIMEOUT_SECONDS,
            retry=Retry(NoBackoff(), 1),
            protocol=2,
        )
        self.process = None

    def start(self):
        log = self.directory / "output.log"
        with log.open("ab") as output:
            command = [find_server_binary(), self.directory / "server.conf", *self._flags]
            env = {"HOME": str(self.directory), "PATH": "/usr/bin:/bin"}
            self.process = subprocess.Popen(command, env=env, stdin=subprocess.DEVNULL, stdout=output, stderr=output)

        def responds_to_ping():
            assert self.process.poll() is None, f"the store did not start:\n{log.read_text()}"
            with contextlib.suppress(redis.ConnectionError):
                return self.client.ping()

        wait_until(responds_to_ping)
        return self

    def kill(self):
        self.process.kill()
        self.process.wait(WAIT_TIMEOUT_SECONDS)

    def close(self):
        if self.process:
            self.kill()
        self.client.close()
        self._socket_directory.cleanup()

    def wait_for_replicas(self, replica_count):
        def are_replicas_online():
            replicas = [value for value in self.client.info("replication").values() if isinstance(value, dict)]
            return sum(replica.get("state") == "online" for replica in replicas) == replica_count

        wait_until(are_replicas_online)

    def list_keys(self):
        """Returns every key in the store, sorted and without `KEY_PREFIX`."""
        return sorted(key.decode().removeprefix(KEY_PREFIX) for key in self.client.scan_iter(count=1000))


@contextlib.contextmanager
def manage_servers(directory):
    """Yields a function that starts a server, which syncs every write unless its `settings` override that."""
    counter = itertools.count()
    with contextlib.ExitStack() as exit_stack:

        def start_server(settings=None, is_sentinel=False):
            defaults, flags = ({}, ["--sentinel"]) if is_sentinel else (DURABLE_SETTINGS, [])
            server = StoreServer(directory / f"store-{next(counter)}", defaults | (settings or {}), flags)
            exit_stack.callback(server.close)
            return server.start()

        yield start_server


class SentinelGroup:
    """A primary, two replicas and a sentinel. `url` first lists a second sentinel, which is down."""

    def __init__(self, new_server, password=None, sentinel_password=None):
        auth_settings = {"requirepass": password, "masterauth": password} if password else {}
        primary = new_server(auth_settings)
        self.servers = [
            primary,
            *(new_server({"replicaof": f"127.0.0.1 {primary.port}", **auth_settings}) for _ in range(2)),
        ]
        primary.wait_for_replicas(2)
        settings = {
            "sentinel monitor": f"{SENTINEL_SERVICE} 127.0.0.1 {primary.port} 1",
            "sentinel down-after-milliseconds": f"{SENTINEL_SERVICE} 3000",
            **({"sentinel auth-pass": f"{SENTINEL_SERVICE} {password}"} if password else {}),
            **({"requirepass": sentinel_password} if sentinel_password else {}),
        }
        self.sentinel = new_server(settings, is_sentinel=True)
        stopped_sentinel = new_server({}, is_sentinel=True)
        stopped_sentinel.kill()
        # By default, a 2 s stall puts a sentinel in TILT mode, in which it does nothing for 30 s.
        self.sentinel.client.execute_command("SENTINEL", "DEBUG", "tilt-trigger", WAIT_TIMEOUT_SECONDS * 1000)
        self.url = f"redis+sentinel://{stopped_sentinel.address},{self.sentinel.address}/{SENTINEL_SERVICE}"

        def has_discovered_replicas():
            replicas = self.sentinel.client.sentinel_slaves(SENTINEL_SERVICE)
            return sum(replica["master-link-status"] == "ok" for replica in replicas) == 2

        wait_until(has_discovered_replicas)

    @property
    def primary(self):
        port = self.sentinel.client.sentinel_master(SENTINEL_SERVICE)["port"]
        return next(server for server in self.servers if server.port == port)


def start_store_cluster(new_server):
    """Returns three servers: the primary of the gateway's slot, its replica, and the primary of all other slots."""
    bus_ports = [reserve_port() for _ in range(3)]
    servers = [new_server({"cluster-enabled": "yes", "cluster-port": port}) for port in bus_ports]
    execute_on_owner, execute_on_replica, execute_on_other = (server.client.execute_command for server in servers)
    slot = execute_on_owner("CLUSTER", "KEYSLOT", KEY_PREFIX)
    owner_id = execute_on_owner("CLUSTER", "MYID")
    execute_on_owner("CLUSTER", "ADDSLOTS", slot)
    execute_on_other("CLUSTER", "ADDSLOTSRANGE", 0, slot - 1, slot + 1, 16383)
    for source_index, target_index in (0, 1), (0, 2), (1, 2):
        meet_command = "CLUSTER", "MEET", "127.0.0.1", servers[target_index].port, bus_ports[target_index]
        servers[source_index].client.execute_command(*meet_command)
    wait_until(
        lambda: all(
            b"cluster_state:ok" in execute("CLUSTER", "INFO")
            for execute in (execute_on_owner, execute_on_replica, execute_on_other)
        )
    )
    execute_on_replica("CLUSTER", "REPLICATE", owner_id)
    servers[0].wait_for_replicas(1)
    wait_until(
        lambda: all(
            b"slave " + owner_id in execute("CLUSTER", "NODES") for execute in (execute_on_owner, execute_on_other)
        )
    )
    return servers
