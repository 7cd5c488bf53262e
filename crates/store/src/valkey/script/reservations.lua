-- Concurrency permits and holds. A view is an account paired with a rule, and a rule is a `Rule` of accounts.rs:
-- { concurrency limit, max children, window indexes, quotas }.

-- Applies the batch's postings, releases its permits, and deletes or replaces its holds.
local function apply_settlements()
  local postings = ARGV[postings_blob_index]
  local offset = 1
  while offset <= #postings do
    local account_index, window_index, expires_at_ms, expiries, spent_requests, spent_tokens, spent_dollars,
      spent_nanos, held_requests, held_tokens, held_dollars, held_nanos, next_offset =
      struct_unpack('<I4Bdc32dddddddd', postings, offset)
    local account = accounts[account_index]
    if window_index == 0 then
      post_to_recent_bucket(account, expiries, spent_requests, spent_tokens, spent_dollars, spent_nanos,
        held_requests, held_tokens, held_dollars, held_nanos)
    else
      account.windows[window_index] = post_to_window(account.windows[window_index], expires_at_ms, spent_requests,
        spent_tokens, spent_dollars, spent_nanos, held_requests, held_tokens, held_dollars, held_nanos)
    end
    account.value = false
    offset = next_offset
  end
  for index, account in ipairs(accounts) do
    if released_permit_counts[index] > 0 then
      account.permit_count = account.permit_count - released_permit_counts[index]
      account.value = false
    end
    account.is_new_child = account.group_key and compute_account_expiry(account) <= now_ms
    if account.is_new_child and not account.value then
      redis_call('ZREM', account.group_key, get_group_member(account))
    end
  end
  call_in_chunks('HDEL', holds_key, deleted_holds)
  for _, hold in ipairs(replaced_holds) do redis_call('HSET', holds_key, hold[1], ARGV[hold[2]]) end
end

-- A view has the capacity that remains under the tightest quota of each resource, before this batch's holds.
local function create_view(account, rule)
  local free_requests = NEVER
  local free_tokens = NEVER
  local free_dollars = NEVER
  local free_nanos = 0
  for _, quota in ipairs(rule[4]) do
    local resource = quota[2]
    local limit = quota[3]
    local requests, tokens, dollars, nanos = get_window_usage(account, quota[1])
    if resource == 1 and limit - requests < free_requests then free_requests = limit - requests end
    if resource == 2 and limit - tokens < free_tokens then free_tokens = limit - tokens end
    if resource == 3 and (limit - dollars - free_dollars) * NANOS_PER_DOLLAR + (quota[4] - nanos - free_nanos) < 0 then
      free_dollars = limit - dollars
      free_nanos = quota[4] - nanos
    end
  end
  account.new_holds = account.new_holds or { 0, 0, 0, 0 }
  return { account = account, rule = rule, free_requests = free_requests, free_tokens = free_tokens,
    free_dollars = free_dollars, free_nanos = free_nanos, new_holds = { 0, 0, 0, 0 } }
end

-- Acquires a permit in all of `call_views` or in none. Returns 0 on success. Otherwise returns the index of the view
-- that is at its concurrency limit, or the negated index of the view whose parent has its maximum of children.
local function acquire_permits(call_views, view_count)
  for index = 1, view_count do
    local account = call_views[index].account
    local rule = call_views[index].rule
    if rule[1] >= 0 and account.permit_count >= rule[1] then return index end
    if rule[2] >= 0 and account.is_new_child
      and redis_call('ZCOUNT', account.group_key, '(' .. now_ms, '+inf') >= rule[2] then
      return -index
    end
  end
  for index = 1, view_count do
    local account = call_views[index].account
    if account.is_new_child then redis_call('ZADD', account.group_key, NEVER, get_group_member(account)) end
    account.permit_count = account.permit_count + 1
    account.value = false
    account.is_new_child = false
  end
  return 0
end

-- Holds the amounts in all of `call_views` or in none, and returns whether it did. A quota cannot reject a call that
-- needs none of its resource, even if the quota is exceeded.
local function try_hold(call_views, view_count, tokens, dollars, nanos)
  for index = 1, view_count do
    local view = call_views[index]
    local account_holds = view.account.new_holds
    if view.free_requests < account_holds[1] + 1 then return false end
    if tokens > 0 and view.free_tokens < account_holds[2] + tokens then return false end
    local remaining_nanos = (view.free_dollars - account_holds[3] - dollars) * NANOS_PER_DOLLAR
      + (view.free_nanos - account_holds[4] - nanos)
    if remaining_nanos < 0 and dollars + nanos > 0 then return false end
  end
  for index = 1, view_count do
    local view_holds = call_views[index].new_holds
    view_holds[1] = view_holds[1] + 1
    view_holds[2] = view_holds[2] + tokens
    view_holds[3] = view_holds[3] + dollars
    view_holds[4] = view_holds[4] + nanos
    local account_holds = call_views[index].account.new_holds
    account_holds[1] = account_holds[1] + 1
    account_holds[2] = account_holds[2] + tokens
    account_holds[3] = account_holds[3] + dollars
    account_holds[4] = account_holds[4] + nanos
  end
  return true
end

local function post_new_holds(view)
  local account = view.account
  local rule = view.rule
  local expiries = { 0, 0, 0, 0 }
  for _, window_index in ipairs(rule[3]) do
    local sliding_window = sliding_windows[window_index]
    if sliding_window then
      local slice_ms = sliding_window[2]
      local expires_at_ms = now_ms - now_ms % slice_ms + slice_ms + sliding_window[1]
      account.windows[window_index] =
        post_to_window(account.windows[window_index], expires_at_ms, 0, 0, 0, 0, unpack(view.new_holds))
    else
      expiries[window_index - #sliding_windows] = calendar_expiries[window_index - #sliding_windows]
    end
  end
  rule.expiries = rule.expiries or struct_pack(EXPIRIES_FORMAT, unpack(expiries))
  post_to_recent_bucket(account, rule.expiries, 0, 0, 0, 0, unpack(view.new_holds))
  account.value = false
end

-- Appends two numbers to `results` for each hold request: the result of `acquire_permits`, and 1 if the hold was taken.
local function admit_hold_requests(results)
  local views = {}
  for index = 1, #view_indexes, 2 do
    views[#views + 1] = create_view(accounts[view_indexes[index]], rules[view_indexes[index + 1]])
  end
  -- A stored hold starts with its admission time, which is 0 while the call has only its permits.
  local admitted_prefix = struct_pack('<d', now_ms)
  local unadmitted_prefix = struct_pack('<d', 0)
  local call_views = {}
  local hset_arguments = {}
  local hold_requests = ARGV[hold_requests_blob_index]
  local offset = 1
  while offset <= #hold_requests do
    local reservation_id, record, permit_flag, hold_flag, tokens, dollars, nanos, view_count, views_offset =
      struct_unpack('<I4c0I4c0BBdddI4', hold_requests, offset)
    for index = 1, view_count do
      call_views[index] = views[struct_unpack('<I4', hold_requests, views_offset + 4 * index - 4)]
    end
    offset = views_offset + 4 * view_count
    local permit_result = permit_flag == 1 and acquire_permits(call_views, view_count) or 0
    local is_held = permit_result == 0 and hold_flag == 1 and try_hold(call_views, view_count, tokens, dollars, nanos)
    if is_held or (permit_flag == 1 and permit_result == 0) then
      hset_arguments[#hset_arguments + 1] = reservation_id
      hset_arguments[#hset_arguments + 1] = (is_held and admitted_prefix or unadmitted_prefix) .. record
    end
    results[#results + 1] = permit_result
    results[#results + 1] = is_held and 1 or 0
  end
  call_in_chunks('HSET', holds_key, hset_arguments)
  for _, view in ipairs(views) do
    if view.new_holds[1] > 0 then post_new_holds(view) end
  end
end
