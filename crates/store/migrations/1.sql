-- Money is in nano-dollars, and times are milliseconds since the Unix epoch.

-- The call log. While a call is in flight, its charge columns contain its hold.
CREATE TABLE calls (
    id INTEGER PRIMARY KEY,
    time INTEGER NOT NULL,
    key TEXT NOT NULL,
    tenant TEXT,
    user TEXT,
    run TEXT,
    run_id TEXT,
    upstream TEXT,
    model TEXT,
    user_windows INTEGER, -- one bit for each window in which the end user is counted, starting with `second`
    warning TEXT,
    admitted INTEGER NOT NULL,
    held INTEGER NOT NULL,
    input_tokens INTEGER NOT NULL,
    output_tokens INTEGER NOT NULL,
    cost INTEGER NOT NULL,
    exact INTEGER NOT NULL,
    latency_ms INTEGER,
    outcome TEXT NOT NULL
);

-- Deferred calls, which the provider is still processing. Their holds stay open across a restart. The note is JSON.
CREATE TABLE jobs (id INTEGER PRIMARY KEY, note TEXT NOT NULL);

-- Keys, runs, alerts and other records. A record that has an owner can be replaced only by that owner.
CREATE TABLE records (
    kind TEXT NOT NULL,
    id TEXT NOT NULL,
    owner TEXT,
    expires INTEGER NOT NULL,
    value BLOB NOT NULL,
    PRIMARY KEY (kind, id)
) WITHOUT ROWID;
CREATE INDEX records_by_expiry ON records (expires);
-- Staged records. Many IDs are random, so each insert into `records` would write a page. They are merged in batches.
CREATE TABLE unfiled (kind, id, owner, expires, value);

-- Calls are aggregated into `tallies` and `sums` every few seconds: all IDs up to `through`, except those in `skipped`,
-- which were in flight. Buckets that expired by `time` are deleted, so the ledger's clock never resumes before it.
CREATE TABLE summed (through INTEGER NOT NULL, time INTEGER NOT NULL);
INSERT INTO summed VALUES (0, 0);
CREATE TABLE skipped (id INTEGER PRIMARY KEY);
CREATE VIEW unsummed_calls AS
    SELECT * FROM calls WHERE id IN skipped
    UNION ALL
    SELECT * FROM calls WHERE id > (SELECT through FROM summed);

-- What each scope has spent in each bucket of each window. A run's spend is in its rollup in `sums` instead.
CREATE TABLE tallies (
    expires INTEGER NOT NULL,
    window TEXT NOT NULL,
    kind TEXT NOT NULL,
    name TEXT NOT NULL,
    requests INTEGER NOT NULL,
    tokens INTEGER NOT NULL,
    spend INTEGER NOT NULL,
    PRIMARY KEY (expires, window, kind, name)
) WITHOUT ROWID;

-- Rollups for reports. `sheet` is the rollup's name, and `name` is the row's name.
CREATE TABLE sums (
    sheet TEXT NOT NULL,
    name TEXT NOT NULL,
    expires INTEGER NOT NULL,
    requests INTEGER NOT NULL,
    input_tokens INTEGER NOT NULL,
    output_tokens INTEGER NOT NULL,
    cost INTEGER NOT NULL,
    bounded_cost INTEGER NOT NULL,
    PRIMARY KEY (sheet, name)
) WITHOUT ROWID;
CREATE INDEX sums_by_expiry ON sums (expires);
