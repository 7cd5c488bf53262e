-- Applies the batch unless it is a duplicate, and builds the response.

local DEAD_NODE_TTL_MS = 7 * 86400000

-- Moves to this node the holds of peers that have shut down, or that have sent no heartbeat for NODE_TIMEOUT_MS (see
-- script_connection.rs), counted from `since_ms` at the earliest. Returns the number of adopted holds.
local function adopt_holds(since_ms)
  local nodes = redis_call('HGETALL', key_prefix .. 'nodes')
  local adopted_count = 0
  for node_index = 1, #nodes, 2 do
    local peer_id = nodes[node_index]
    local heartbeat_ms = struct_unpack('<d', nodes[node_index + 1])
    if peer_id ~= node_id and (heartbeat_ms == 0 or now_ms - math.max(heartbeat_ms, since_ms) > NODE_TIMEOUT_MS) then
      local peer_holds = redis_call('HGETALL', key_prefix .. 'holds:' .. peer_id)
      for hold_index = 1, #peer_holds, 2 do
        redis_call('HSET', holds_key, peer_holds[hold_index], peer_holds[hold_index + 1])
      end
      adopted_count = adopted_count + #peer_holds / 2
      redis_call('DEL', key_prefix .. 'holds:' .. peer_id)
      redis_call('HDEL', key_prefix .. 'nodes', peer_id)
      redis_call('HSET', key_prefix .. 'node:' .. peer_id, 'dead', 1)
      redis_call('PEXPIRE', key_prefix .. 'node:' .. peer_id, DEAD_NODE_TTL_MS)
    end
  end
  return adopted_count
end

-- The time at which the batch was applied, the number of adopted holds, and the results of hold requests and swaps.
local results = is_duplicate and cmsgpack.unpack(last_results) or { now_ms, 0 }
redis_call('HSET', meta_key, 'id', expected_store_id, 'format', math.max(format_version, required_format_version),
  'batches', batch_count + 1, 'now', now_ms, 'clock', clock_ms, 'resumed', resumed_at_ms)
load_accounts()
if not is_duplicate then
  -- The server does not roll back a script that fails. Empty results mark the batch as started, so a retry is rejected.
  redis_call('HSET', node_key, 'sequence', sequence, 'verdicts', '')
  apply_settlements()
  admit_hold_requests(results)
  save_accounts()
  for _, rollup in ipairs(rollups) do add_to_rollup(unpack(rollup)) end
  if log_entry[1] > 0 then append_to_log(unpack(log_entry)) end
  local is_maintenance_due, is_gateway, is_exporting, max_log_age_ms = unpack(maintenance)
  if is_maintenance_due or #record_writes > 0 then delete_expired_records(MAX_CLEANUP_STEPS + 2 * #record_writes) end
  write_records(results)
  if is_maintenance_due then trim_log(max_log_age_ms) end
  if is_maintenance_due and (is_gateway or is_exporting) then
    results[2] = adopt_holds(is_exporting and 0 or resumed_at_ms)
  end
  redis_call('HSET', node_key, 'verdicts', cmsgpack.pack(results))
end
if is_dead then
  -- A dead node records no heartbeat. Its next batch returns 'node_dead'.
elseif node_info ~= '' then
  redis_call('HSET', key_prefix .. 'nodes', node_id, struct_pack('<d', now_ms) .. node_info)
elseif redis_call('EXISTS', holds_key) == 1 then
  -- The node is shutting down. A heartbeat of 0 makes a peer adopt its holds without waiting for the timeout.
  redis_call('HSET', key_prefix .. 'nodes', node_id, struct_pack('<d', 0))
else
  redis_call('HDEL', key_prefix .. 'nodes', node_id)
  redis_call('PEXPIRE', node_key, TTL_MARGIN_MS)
end

local account_values = {}
for index, account in ipairs(accounts) do
  account_values[index] = is_balance_requested[index] and account.value or ''
end
local record_values = {}
for index, record_read in ipairs(record_reads) do
  record_values[index] = redis_call('HGET', key_prefix .. 'records:' .. record_read[1], record_read[2])
end
local new_change_count = change_count - applied_change_count
local has_new_changes = applied_change_count >= 0 and new_change_count > 0 and new_change_count <= MAX_RETAINED_CHANGES
local new_changes = has_new_changes and redis_call('LRANGE', key_prefix .. 'changes', -new_change_count, -1) or {}
local node_holds = results[2] > 0 and redis_call('HVALS', holds_key) or {}
return { 'ok', now_ms, batch_count + 1, results, account_values, record_values, change_count, new_changes, node_holds }
