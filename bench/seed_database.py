"""Seeds a gateway's SQLite database with synthetic calls, and with the rollups that the gateway would have written."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import sqlite3
import time
from collections.abc import Iterator
from datetime import UTC, date, datetime, timedelta
from pathlib import Path
from typing import Any

DAY_COUNT = 90
DAY_MS = 86_400_000
NEVER_EXPIRES_MS = 2**63 - 1
KEY_COUNT = 10_000
TENANT_COUNT = 500
USERS_PER_KEY = 5
CALLS_PER_RUN = 20
ALERT_COUNT = 5_000
MODELS = ["gpt-5-mini", "gpt-5", "claude-sonnet-4-5"]
# The retention of a run's record and rollups.
RUN_RETENTION_DAYS = 31

# Every tenth block of CALLS_PER_RUN IDs is one run of one key. Other calls use a random key, skewed to low indexes, and
# half of them name an end user. 3% are refused, and 0.2% time out and are charged an upper bound.
INSERT_CALLS_SQL = f"""
WITH RECURSIVE ids(id) AS (SELECT :first UNION ALL SELECT id + 1 FROM ids WHERE id < :last),
random_values AS MATERIALIZED (
    SELECT id, id / {CALLS_PER_RUN} AS block,
        random() & 0xffffffffffff AS random_a, random() & 0xffffffffffff AS random_b FROM ids
),
samples AS MATERIALIZED (
    SELECT id, :start + (id - 1) * :span / :calls AS time, random_a, random_b,
        iif(block % 10, (random_a % 100000) * (random_a % 100000) / {10**10 // KEY_COUNT},
            block / 10 * 7919 % {KEY_COUNT}) AS key_index,
        iif(block % 10, NULL,
            printf('run_%011x%011x', :start + block * {CALLS_PER_RUN} * :span / :calls, block)) AS run,
        random_b % 1000 >= 30 AS admitted, random_b % 1000 = 999 OR random_b % 1000 = 998 AS is_timeout,
        CASE WHEN random_b / 1000 % 10 < 7 THEN 0 WHEN random_b / 1000 % 10 < 9 THEN 1 ELSE 2 END AS model
    FROM random_values
)
INSERT INTO calls (id, time, key, tenant, user, run, run_id, upstream, model, admitted, held, input_tokens,
    output_tokens, cost, exact, latency_ms, outcome)
SELECT id, time, printf('key-%05d', key_index), printf('tenant-%03d', key_index % {TENANT_COUNT}),
    iif(run IS NULL AND random_b / 10000 % 2,
        printf('user-%d-%d', key_index, random_b / 20000 % {USERS_PER_KEY}), NULL),
    run, run,
    iif(model = 2, 'anthropic', 'openai'),
    CASE model WHEN 0 THEN '{MODELS[0]}' WHEN 1 THEN '{MODELS[1]}' ELSE '{MODELS[2]}' END,
    admitted, admitted * 5000000, admitted * (100 + random_a % 3000), admitted * (20 + random_a % 700),
    admitted * iif(is_timeout, 5000000, 100000 + random_a % 2000000), NOT is_timeout,
    iif(admitted, 300 + random_a % 4000, NULL),
    CASE WHEN is_timeout THEN 'timeout' WHEN admitted THEN 'ok'
        WHEN random_b % 1000 < 20 THEN 'requests' ELSE 'spend' END
FROM samples
"""
CALL_AGGREGATES_SQL = "count(*), sum(input_tokens), sum(output_tokens), sum(cost), sum(iif(exact, 0, cost))"
ROLLUP_AGGREGATES_SQL = "sum(requests), sum(input_tokens), sum(output_tokens), sum(cost), sum(bounded_cost)"
UPSERT_ROLLUP_SQL = """ON CONFLICT DO UPDATE SET requests = requests + excluded.requests, cost = cost + excluded.cost,
    input_tokens = input_tokens + excluded.input_tokens, output_tokens = output_tokens + excluded.output_tokens,
    bounded_cost = bounded_cost + excluded.bounded_cost"""
# The store's daily and monthly rollups, each as (key columns, condition on calls, retention in days).
ROLLUPS = {
    "spend": (["key", "tenant", "upstream", "model"], "admitted", 402),
    "totals": (["tenant", "tenant", "upstream", "model"], "admitted", 402),
    "users": (["key", "tenant", "user"], "admitted AND user IS NOT NULL", DAY_COUNT + 1),
    "runs": (["key", "tenant", "run"], "admitted AND run IS NOT NULL", DAY_COUNT + 1),
    "guards": (["key", "tenant", "'refusal'", "outcome"], "NOT admitted", 433),
}
ALL_TIME_ROLLUPS = ["spend", "totals"]

Record = tuple[str, str, int, dict[str, Any]]


def seed_database(database_path: Path, call_count: int) -> None:
    """`database_path` must be an empty database whose time zone is UTC. The last call has the current time."""
    now_ms = int(time.time() * 1000)
    today = datetime.now(UTC).date()
    days = [today - timedelta(days_ago) for days_ago in reversed(range(DAY_COUNT))]
    start_ms = get_day_start_ms(days[0])
    span_ms = now_ms - start_ms
    with contextlib.closing(sqlite3.connect(database_path)) as database:
        database.executescript("PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF; PRAGMA cache_size = -500000")
        for day in days:
            # The highest IDs whose times are before the start and the end of `day`.
            previous_id, last_id = (
                min(call_count, -(-(get_day_start_ms(day + timedelta(day_offset)) - start_ms) * call_count // span_ms))
                for day_offset in (0, 1)
            )
            if previous_id < last_id:
                database.execute(
                    INSERT_CALLS_SQL,
                    {
                        "first": previous_id + 1,
                        "last": last_id,
                        "start": start_ms,
                        "span": span_ms,
                        "calls": call_count,
                    },
                )
                write_daily_rollups(
                    database,
                    day,
                    f"calls WHERE id BETWEEN {previous_id + 1} AND {last_id}",
                    (today - day).days < RUN_RETENTION_DAYS,
                )
        for month in sorted({f"{day:%Y-%m}" for day in days}):
            for rollup, (_, _, retention_days) in ROLLUPS.items():
                merge_rollups(
                    database, f"{rollup}/{month}", f"{rollup}/{month}-??", now_ms + (retention_days + 31) * DAY_MS
                )
        for rollup in ALL_TIME_ROLLUPS:
            merge_rollups(database, f"{rollup}/all", f"{rollup}/????-??", NEVER_EXPIRES_MS)
        write_window_counters(database, today)
        records = [
            *generate_key_and_tenant_records(start_ms),
            *generate_alert_records(start_ms, now_ms),
            *generate_run_records(database),
        ]
        rows = ((kind, name, expires_ms, json.dumps(value).encode()) for kind, name, expires_ms, value in records)
        database.executemany("INSERT INTO records (kind, id, expires, value) VALUES (?,?,?,?)", rows)
        database.execute("UPDATE summed SET through = ?, time = ?", (call_count, now_ms))
        database.commit()
    # Without this, the gateway's first sync would have to flush the whole file.
    os.sync()


def get_day_start_ms(day: date) -> int:
    return (day - date(1970, 1, 1)).days * DAY_MS


def write_daily_rollups(database: sqlite3.Connection, day: date, calls_source: str, include_runs: bool) -> None:
    def insert_rollup(rollup: str, key_columns: list[str], condition: str, retention_days: int) -> None:
        key_expression = " || char(31) || ".join(key_columns)
        expires_ms = get_day_start_ms(day) + (retention_days + 1) * DAY_MS
        columns = f"{rollup}, {key_expression}, {expires_ms}, {CALL_AGGREGATES_SQL}"
        select_sql = f"SELECT {columns} FROM {calls_source} AND {condition} GROUP BY 1, 2"
        database.execute(f"INSERT INTO sums {select_sql} {UPSERT_ROLLUP_SQL}")

    for rollup, (key_columns, condition, retention_days) in ROLLUPS.items():
        insert_rollup(f"'{rollup}/{day}'", key_columns, condition, retention_days)
    insert_rollup(f"'days/{day:%Y-%m}'", [f"'{day}'", "model"], "admitted", 3650)
    if include_runs:
        insert_rollup("'tree/' || run_id", ["'model'", "model"], "admitted AND run_id IS NOT NULL", RUN_RETENTION_DAYS)
        insert_rollup(
            "'tree/' || run_id", ["'refusal'", "outcome"], "NOT admitted AND run_id IS NOT NULL", RUN_RETENTION_DAYS
        )


def merge_rollups(database: sqlite3.Connection, rollup: str, source_glob: str, expires_ms: int) -> None:
    select_sql = f"SELECT ?, name, ?, {ROLLUP_AGGREGATES_SQL} FROM sums WHERE sheet GLOB '{source_glob}' GROUP BY name"
    database.execute(f"INSERT INTO sums {select_sql}", (rollup, expires_ms))


def write_window_counters(database: sqlite3.Connection, today: date) -> None:
    """Writes each scope's usage in its calendar windows. The sliding windows stay empty."""
    monday = today - timedelta(today.weekday())
    month_start = today.replace(day=1)
    windows: dict[str, tuple[int, list[object]]] = {
        "day": (get_day_start_ms(today) + DAY_MS, [today]),
        "week": (get_day_start_ms(monday) + 7 * DAY_MS, [monday + timedelta(day_offset) for day_offset in range(7)]),
        "month": (get_day_start_ms((month_start + timedelta(31)).replace(day=1)), [f"{month_start:%Y-%m}"]),
        "total": (NEVER_EXPIRES_MS, ["all"]),
    }
    upsert_sql = """INSERT INTO tallies VALUES (?,?,?,?,?,?,?) ON CONFLICT DO UPDATE SET
        requests = requests + excluded.requests, tokens = tokens + excluded.tokens, spend = spend + excluded.spend"""
    select_sql = "SELECT name, requests, input_tokens + output_tokens, cost FROM sums WHERE sheet = ?"
    for window, (expires_ms, periods) in windows.items():
        for period in periods:
            for name, *amounts in database.execute(select_sql, (f"spend/{period}",)).fetchall():
                scopes = [*zip(["key", "tenant", "upstream"], name.split("\x1f"), strict=False), ("deployment", "")]
                database.executemany(upsert_sql, [(expires_ms, window, *scope, *amounts) for scope in scopes])


def generate_key_and_tenant_records(created_ms: int) -> Iterator[Record]:
    for index in range(KEY_COUNT):
        name = f"key-{index:05}"
        tenant = f"tenant-{index % TENANT_COUNT:03}"
        key = {"name": name, "hash": hashlib.sha256(name.encode()).hexdigest(), "policy": "chat", "tenant": tenant}
        yield "key", name, NEVER_EXPIRES_MS, key | {"created": created_ms}
    for index in range(TENANT_COUNT):
        # Every second tenant has a `total` budget, whose forecast reads the last week's rollups.
        spend = {"total": "100"} if index % 2 else {"month": "100"}
        yield "control", f"tenant/tenant-{index:03}", NEVER_EXPIRES_MS, {"limits": {"spend": spend}}


def generate_alert_records(start_ms: int, now_ms: int) -> Iterator[Record]:
    for index, opened_ms in enumerate(range(start_ms, now_ms, (now_ms - start_ms) // ALERT_COUNT)):
        name = f"{opened_ms:011x}{index:016x}"
        key = f"key-{index:05}"
        opened_at, closed_at = (
            datetime.fromtimestamp(timestamp_ms / 1000, UTC).isoformat()
            for timestamp_ms in (opened_ms, opened_ms + DAY_MS)
        )
        alert = {"id": name, "signal": "budget", "scope": "key", "name": key, "opened": opened_at, "closed": closed_at}
        evidence = {"message": "Past 80% of a budget.", "seen": 4, "usual": 5, "reasons": [], "keys": []}
        yield "alert", name, now_ms + DAY_COUNT * DAY_MS, alert | evidence | {"responses": []}
        yield (
            "audit",
            name,
            now_ms + DAY_COUNT * DAY_MS,
            {"time": opened_at, "by": "admin API", "action": "grant", "subject": key},
        )


def generate_run_records(database: sqlite3.Connection) -> Iterator[Record]:
    for (rollup,) in database.execute("SELECT DISTINCT sheet FROM sums WHERE sheet GLOB 'tree/*'").fetchall():
        run_id = rollup.removeprefix("tree/")
        started_ms = int(run_id[4:15], 16)
        block = int(run_id[15:], 16)
        run = {"id": run_id, "key": f"key-{block // 10 * 7919 % KEY_COUNT:05}", "policy": "chat", "started": started_ms}
        yield "run", run_id, started_ms + RUN_RETENTION_DAYS * DAY_MS, run | {"asked": {}}
