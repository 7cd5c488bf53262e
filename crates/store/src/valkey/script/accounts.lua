-- An account is a scope's concurrency permit count and its seven windows.
--
-- All calls of one day have the same expiries in the four calendar windows (day, week, month, total). They are
-- therefore summed in one `recent` bucket, which is merged into those windows when a call has other expiries.

-- The permit count, the four expiries and eight amounts of `recent`, and the lengths of the windows that follow.
local ACCOUNT_FORMAT = '<dc32ddddddddI4I4I4I4I4I4I4'
local EXPIRIES_FORMAT = '<dddd'
local EMPTY_ACCOUNT = string.rep('\0', 132)
local WINDOW_COUNT = 7

-- `idle_ttl_ms` is 0 for an account that has no idle TTL. `group_key` is false unless the scope is counted under a
-- parent; it names the sorted set of that parent's active children.
local function decode_account(key, value, idle_ttl_ms, group_key)
  local permit_count, recent_expiries, spent_requests, spent_tokens, spent_dollars, spent_nanos, held_requests,
    held_tokens, held_dollars, held_nanos, second_length, minute_length, hour_length, day_length, week_length,
    month_length, total_length, offset = struct_unpack(ACCOUNT_FORMAT, value)
  -- Each length is replaced by the window's bytes, which saves allocating a second table.
  local windows = { second_length, minute_length, hour_length, day_length, week_length, month_length, total_length }
  for window_index = 1, WINDOW_COUNT do
    local length = windows[window_index]
    windows[window_index] = length > 0 and substring(value, offset, offset + length - 1) or ''
    offset = offset + length
  end
  return {
    key = key,
    -- The encoded account, or false if it has changed and must be saved.
    value = value,
    idle_ttl_ms = idle_ttl_ms,
    group_key = group_key,
    permit_count = permit_count,
    recent_expiries = recent_expiries,
    recent = { spent_requests, spent_tokens, spent_dollars, spent_nanos, held_requests, held_tokens, held_dollars,
      held_nanos },
    windows = windows,
    new_holds = false,
    is_new_child = false,
  }
end

local function encode_account(account)
  local windows = account.windows
  local spent_requests, spent_tokens, spent_dollars, spent_nanos, held_requests, held_tokens, held_dollars,
    held_nanos = unpack(account.recent)
  local spent_carry = floor(spent_nanos / NANOS_PER_DOLLAR)
  local held_carry = floor(held_nanos / NANOS_PER_DOLLAR)
  return struct_pack(ACCOUNT_FORMAT, account.permit_count, account.recent_expiries,
    spent_requests, spent_tokens, spent_dollars + spent_carry, spent_nanos - spent_carry * NANOS_PER_DOLLAR,
    held_requests, held_tokens, held_dollars + held_carry, held_nanos - held_carry * NANOS_PER_DOLLAR,
    #windows[1], #windows[2], #windows[3], #windows[4], #windows[5], #windows[6], #windows[7])
    .. windows[1] .. windows[2] .. windows[3] .. windows[4] .. windows[5] .. windows[6] .. windows[7]
end

local function merge_recent_bucket(account)
  for window_index = #sliding_windows + 1, WINDOW_COUNT do
    local expires_at_ms = struct_unpack('<d', account.recent_expiries, 8 * (window_index - #sliding_windows) - 7)
    account.windows[window_index] = post_to_window(account.windows[window_index], expires_at_ms, unpack(account.recent))
  end
  account.recent_expiries = substring(EMPTY_ACCOUNT, 1, 32)
  account.recent = { 0, 0, 0, 0, 0, 0, 0, 0 }
end

local function post_to_recent_bucket(account, expiries, spent_requests, spent_tokens, spent_dollars, spent_nanos,
    held_requests, held_tokens, held_dollars, held_nanos)
  if account.recent_expiries ~= expiries then
    merge_recent_bucket(account)
    account.recent_expiries = expiries
  end
  local recent = account.recent
  recent[1] = recent[1] + spent_requests
  recent[2] = recent[2] + spent_tokens
  recent[3] = recent[3] + spent_dollars
  recent[4] = recent[4] + spent_nanos
  recent[5] = recent[5] + held_requests
  recent[6] = recent[6] + held_tokens
  recent[7] = recent[7] + held_dollars
  recent[8] = recent[8] + held_nanos
end

-- Returns the requests, tokens, dollars and nano-dollars that are spent or held in one window.
local function get_window_usage(account, window_index)
  local window = remove_expired_buckets(account.windows[window_index])
  account.windows[window_index] = window
  local requests = 0
  local tokens = 0
  local dollars = 0
  local nanos = 0
  if window ~= '' then
    local _, spent_requests, spent_tokens, spent_dollars, spent_nanos, held_requests, held_tokens, held_dollars,
      held_nanos = struct_unpack(BUCKET_FORMAT, window)
    requests = spent_requests + held_requests
    tokens = spent_tokens + held_tokens
    dollars = spent_dollars + held_dollars
    nanos = spent_nanos + held_nanos
  end
  local calendar_index = window_index - #sliding_windows
  if calendar_index <= 0 or struct_unpack('<d', account.recent_expiries, 8 * calendar_index - 7) <= now_ms then
    return requests, tokens, dollars, nanos
  end
  local recent = account.recent
  return requests + recent[1] + recent[5], tokens + recent[2] + recent[6], dollars + recent[3] + recent[7],
    nanos + recent[4] + recent[8]
end

-- Returns the time at which the account has no permits and no usage in any window.
local function compute_account_expiry(account)
  if account.permit_count > 0 then return NEVER end
  local expires_at_ms = 0
  merge_recent_bucket(account)
  for _, window in ipairs(account.windows) do
    window = remove_expired_buckets(window)
    if window ~= '' then
      local _, spent_requests, _, _, _, held_requests = struct_unpack(BUCKET_FORMAT, window)
      if spent_requests ~= 0 or held_requests ~= 0 then
        expires_at_ms = math.max(expires_at_ms, (struct_unpack('<d', window, #window - BUCKET_BYTES + 1)))
      end
    end
  end
  return math.min(expires_at_ms, NEVER)
end

local function get_group_member(account)
  return substring(account.key, #key_prefix + 1)
end

-- Saves an account that is counted under a parent. It expires with its last bucket, and its group with its last member.
local function save_child_account(account)
  local expires_at_ms = compute_account_expiry(account)
  local group_key = account.group_key
  account.value = encode_account(account)
  if expires_at_ms <= now_ms then
    redis_call('DEL', account.key)
  elseif expires_at_ms == NEVER then
    redis_call('SET', account.key, account.value)
  else
    redis_call('SET', account.key, account.value, 'PX', format_ttl_ms(expires_at_ms))
  end
  redis_call('ZADD', group_key, expires_at_ms, get_group_member(account))
  redis_call('ZREMRANGEBYSCORE', group_key, '-inf', now_ms)
  local group_expires_at_ms = tonumber(redis_call('ZRANGE', group_key, -1, -1, 'WITHSCORES')[2]) or NEVER
  if group_expires_at_ms < NEVER then
    redis_call('PEXPIRE', group_key, format_ttl_ms(group_expires_at_ms))
  else
    redis_call('PERSIST', group_key)
  end
end

local accounts = {}
local is_balance_requested = {}

local function load_accounts()
  local properties = ARGV[properties_blob_index]
  local offset = 1
  for index, value in ipairs(call_in_chunks('MGET', nil, account_keys)) do
    local idle_ttl_ms, balance_flag, group_key, next_offset = struct_unpack('<ddI4c0', properties, offset)
    offset = next_offset
    accounts[index] =
      decode_account(account_keys[index], value or EMPTY_ACCOUNT, idle_ttl_ms, group_key ~= '' and group_key)
    is_balance_requested[index] = balance_flag == 1
  end
end

local function save_accounts()
  local mset_arguments = {}
  for _, account in ipairs(accounts) do
    if not account.value and account.group_key then
      save_child_account(account)
    elseif not account.value then
      account.value = encode_account(account)
      if account.idle_ttl_ms > 0 then
        redis_call('SET', account.key, account.value, 'PX', format_ttl_ms(now_ms + account.idle_ttl_ms))
      else
        mset_arguments[#mset_arguments + 1] = account.key
        mset_arguments[#mset_arguments + 1] = account.value
      end
    end
  end
  call_in_chunks('MSET', nil, mset_arguments)
end
