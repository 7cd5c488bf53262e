-- Applies one node's batch atomically. The script handles accounts and records generically: it has no knowledge of
-- scope kinds or record contents.
--
-- KEYS[1]  the `meta` hash; every other key has the same prefix, and therefore the same cluster slot
-- ARGV[1]  the `Header` of worker.rs, as a MessagePack array
-- ARGV[2]  the output of `Batch::encode_body`, as a MessagePack array
-- ARGV[n]  binary blobs that the body refers to by index; index 0 means no blob
--
-- Lua numbers are doubles, which are exact only below 2^53, so money is a pair: dollars and nano-dollars.
--
-- The files of this directory are concatenated into one script. This file is first, and validates the batch.

local NANOS_PER_DOLLAR = 1e9
local NEVER = 2 ^ 62
-- A longer interval between two batches of any nodes indicates an outage or a clock jump.
local MAX_BATCH_GAP_MS = 2000
local TTL_MARGIN_MS = 60000
local MAX_COMMAND_ARGUMENTS = 1000

local redis_call = redis.call
local struct_pack = struct.pack
local struct_unpack = struct.unpack
local floor = math.floor
local substring = string.sub

local meta_key = KEYS[1]
local key_prefix = substring(meta_key, 1, -5)
local node_id, sequence, expected_store_id, max_format_version, required_format_version, checkpoint_batch_count,
  clock_ms, day_start_ms, calendar_expiries, sliding_windows, applied_change_count, node_info =
  unpack(cmsgpack.unpack(ARGV[1]))
local body, account_tables, account_blobs, maintenance = unpack(cmsgpack.unpack(ARGV[2]))
local deleted_holds, replaced_holds, rollups, log_entry, record_writes, record_reads = unpack(body)
local account_keys, released_permit_counts, rules, view_indexes = unpack(account_tables)
local properties_blob_index, postings_blob_index, hold_requests_blob_index = unpack(account_blobs)

local store_id, format_version, batch_count, last_now_ms, last_clock_ms, change_count, resumed_at_ms =
  unpack(redis_call('HMGET', meta_key, 'id', 'format', 'batches', 'now', 'clock', 'changes', 'resumed'))
format_version = store_id and tonumber(format_version) or 0
batch_count = tonumber(batch_count) or 0
change_count = tonumber(change_count) or 0
if format_version > max_format_version then return { 'unsupported_format', format_version } end
-- A node without a checkpoint must not accept a store that running nodes reject.
if checkpoint_batch_count == 0 and redis_call('EXISTS', key_prefix .. 'disputed') == 1 then
  return { 'rejected_by_peers' }
end
if (store_id or checkpoint_batch_count > 0) and store_id ~= expected_store_id then
  if sequence > 1 then redis_call('SET', key_prefix .. 'disputed', 1, 'PX', MAX_BATCH_GAP_MS) end
  return { 'store_id_mismatch', store_id }
end

local node_key = key_prefix .. 'node:' .. node_id
local holds_key = key_prefix .. 'holds:' .. node_id
local last_sequence, last_results, is_dead = unpack(redis_call('HMGET', node_key, 'sequence', 'verdicts', 'dead'))
last_sequence = tonumber(last_sequence) or 0
-- A store that has lost writes gets a new ID, so that nodes which cannot detect the loss reject it too.
if batch_count < checkpoint_batch_count or (last_sequence > 0 and last_sequence < sequence - 1) then
  redis_call('HSET', meta_key, 'id', 'set-back-' .. node_id)
  return { 'store_id_mismatch', 'set-back-' .. node_id }
end
if last_sequence > sequence then return { 'outdated_sequence' } end

-- `now_ms` never decreases. This is the algorithm of `MonotonicClock`.
if clock_ms == 0 then
  local server_time = redis_call('TIME')
  clock_ms = server_time[1] * 1000 + floor(server_time[2] / 1000)
end
last_now_ms = tonumber(last_now_ms) or clock_ms
last_clock_ms = tonumber(last_clock_ms) or clock_ms
local now_ms = math.max(clock_ms, last_now_ms + floor(math.max(clock_ms - last_clock_ms, 0) / 2))
if now_ms == last_now_ms and clock_ms >= last_clock_ms then clock_ms = last_clock_ms end

-- After an outage or a clock jump every heartbeat is old, so the node timeout is measured from `resumed_at_ms`.
resumed_at_ms = now_ms - last_now_ms > MAX_BATCH_GAP_MS and now_ms or tonumber(resumed_at_ms) or 0

-- A stored record is its owner, a newline, and its payload.
local function get_payload(record)
  return record and substring(record, string.find(record, '\n', 1, true) + 1)
end

local is_duplicate = last_sequence == sequence
if is_duplicate and last_results == '' then return { 'partly_applied' } end
if not is_duplicate then
  if is_dead then return { 'node_dead' } end
  if last_sequence == 0 and sequence > 1 then return { 'node_unknown' } end
  if now_ms < day_start_ms or now_ms >= calendar_expiries[1] then return { 'wrong_day', now_ms } end
  if #view_indexes > 0 and redis_call('EXISTS', key_prefix .. 'records:move') == 1 then return { 'migrated' } end
  for _, record_write in ipairs(record_writes) do
    local kind, record_id, _, _, mode, expected_blob_index = unpack(record_write)
    if mode == 'condition' then
      local stored_record = redis_call('HGET', key_prefix .. 'records:' .. kind, record_id)
      if get_payload(stored_record) ~= (ARGV[expected_blob_index] or false) then
        return { 'condition_failed', record_id }
      end
    end
  end
end

-- Runs `command` over any number of `arguments`, in chunks that fit the Lua stack. Concatenates array responses.
local function call_in_chunks(command, key, arguments)
  local combined_response
  for first_index = 1, #arguments, MAX_COMMAND_ARGUMENTS do
    local last_index = math.min(first_index + MAX_COMMAND_ARGUMENTS - 1, #arguments)
    local response = key and redis_call(command, key, unpack(arguments, first_index, last_index))
      or redis_call(command, unpack(arguments, first_index, last_index))
    if not combined_response then
      combined_response = response
    elseif type(response) == 'table' then
      for index = 1, #response do combined_response[first_index + index - 1] = response[index] end
    end
  end
  return combined_response or {}
end

-- The server expires keys by `clock_ms`, which may be behind `now_ms`. The TTL is formatted as an integer because
-- some server versions convert a round number to 1e+8.
local function format_ttl_ms(expires_at_ms)
  return string.format('%d', expires_at_ms - clock_ms + TTL_MARGIN_MS)
end
