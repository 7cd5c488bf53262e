-- Rollups, the call log and records.

local MAX_RETAINED_CHANGES = 1000
local MAX_CLEANUP_STEPS = 200

-- A rollup row has the layout of a bucket, so `add_to_bucket` adds its counters.
local function add_to_rollup(rollup_name, row_names, rows_blob_index)
  local rollup_key = key_prefix .. 'sheet:' .. rollup_name
  local row_deltas = ARGV[rows_blob_index]
  local hset_arguments = {}
  local max_expiry_ms = 0
  for index, row in ipairs(call_in_chunks('HMGET', rollup_key, row_names)) do
    local expires_at_ms, requests, input_tokens, cost_dollars, cost_nanos, padding, output_tokens, bounded_dollars,
      bounded_nanos = struct_unpack(BUCKET_FORMAT, row_deltas, BUCKET_BYTES * (index - 1) + 1)
    if not row and expires_at_ms > now_ms then
      row = struct_pack(BUCKET_FORMAT, expires_at_ms, 0, 0, 0, 0, 0, 0, 0, 0)
      max_expiry_ms = math.max(max_expiry_ms, expires_at_ms)
    end
    if row then
      hset_arguments[#hset_arguments + 1] = row_names[index]
      hset_arguments[#hset_arguments + 1] = add_to_bucket(row, 1, 1, requests, input_tokens, cost_dollars, cost_nanos,
        padding, output_tokens, bounded_dollars, bounded_nanos)
    end
  end
  call_in_chunks('HSET', rollup_key, hset_arguments)
  if max_expiry_ms > 0 and max_expiry_ms < NEVER and redis_call('PTTL', rollup_key) < max_expiry_ms - clock_ms then
    redis_call('PEXPIRE', rollup_key, format_ttl_ms(max_expiry_ms))
  end
end

-- Appends one stream entry that has all of the batch's finished calls. Its ID is that of its last call.
local function append_to_log(id_count, calls_blob_index, max_calls)
  local last_id = redis_call('HINCRBY', meta_key, 'calls', id_count)
  local min_id = string.format('%d', math.max(last_id - max_calls, 0))
  redis_call('XADD', key_prefix .. 'log', 'MINID', '~', min_id, last_id .. '-0', 'time', now_ms, 'calls',
    ARGV[calls_blob_index])
end

-- Deletes entries older than `max_age_ms`. The step doubles after each old entry, to keep up with any backlog.
local function trim_log(max_age_ms)
  local start_id = 0
  local step = 1
  for _ = 1, MAX_CLEANUP_STEPS do
    local entry = redis_call('XRANGE', key_prefix .. 'log', start_id .. '-0', '+', 'COUNT', 1)[1]
    if entry and tonumber(entry[2][2]) < now_ms - max_age_ms then
      local entry_id = tonumber(string.match(entry[1], '^%d+'))
      redis_call('XTRIM', key_prefix .. 'log', 'MINID', entry_id .. '-1')
      start_id = entry_id + step
      step = math.min(2 * step, 4096)
    elseif step > 2 then
      start_id = 0
      step = 1
    else
      return
    end
  end
end

local function delete_record(kind, record_id)
  redis_call('HDEL', key_prefix .. 'records:' .. kind, record_id)
  redis_call('ZREM', key_prefix .. 'ids:' .. kind, record_id)
  redis_call('ZREM', key_prefix .. 'expiries', kind .. ':' .. record_id)
end

local function delete_expired_records(max_count)
  local members = redis_call('ZRANGEBYSCORE', key_prefix .. 'expiries', '-inf', now_ms, 'LIMIT', 0, max_count)
  for _, member in ipairs(members) do delete_record(string.match(member, '^([^:]*):(.*)$')) end
end

-- Appends one number to `results` for each swap: 1 if the record had the expected payload and was written, else 0.
local function write_records(results)
  for _, record_write in ipairs(record_writes) do
    local kind, record_id, value_blob_index, expires_at_ms, mode, expected_blob_index, is_broadcast =
      unpack(record_write)
    local records_key = key_prefix .. 'records:' .. kind
    local expiries_key = key_prefix .. 'expiries'
    local member = kind .. ':' .. record_id
    local stored_record = redis_call('HGET', records_key, record_id)
    local is_allowed = true
    if mode == 'swap' then
      is_allowed = get_payload(stored_record) == (ARGV[expected_blob_index] or false)
      results[#results + 1] = is_allowed and 1 or 0
    elseif mode == 'put' and stored_record then
      -- A put neither changes a record's owner nor shortens its lifetime.
      is_allowed = string.match(stored_record, '^[^\n]*') == string.match(ARGV[value_blob_index], '^[^\n]*')
      expires_at_ms = math.max(expires_at_ms, tonumber(redis_call('ZSCORE', expiries_key, member)) or NEVER)
    end
    if is_allowed and value_blob_index == 0 then
      delete_record(kind, record_id)
    elseif is_allowed then
      redis_call('HSET', records_key, record_id, ARGV[value_blob_index])
      redis_call('ZADD', key_prefix .. 'ids:' .. kind, 0, record_id)
      if expires_at_ms < NEVER then
        redis_call('ZADD', expiries_key, expires_at_ms, member)
      else
        redis_call('ZREM', expiries_key, member)
      end
    end
    if is_allowed and is_broadcast then
      change_count = redis_call('HINCRBY', meta_key, 'changes', 1)
      redis_call('RPUSH', key_prefix .. 'changes',
        struct_pack('<I4c0I4c0', #kind, kind, #record_id, record_id) .. (ARGV[value_blob_index] or ''))
      redis_call('LTRIM', key_prefix .. 'changes', -MAX_RETAINED_CHANGES, -1)
    end
  end
end
