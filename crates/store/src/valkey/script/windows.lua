-- A window is a string of buckets in order of expiry, preceded by one bucket that holds their sum.
-- A bucket is nine doubles: its expiry; requests, tokens, dollars and nano-dollars spent; and the same four held.

local BUCKET_FORMAT = '<ddddddddd'
local BUCKET_BYTES = 72

-- Returns the bucket at `offset` of `buckets`, with `sign` times the eight amounts added.
local function add_to_bucket(buckets, offset, sign, spent_requests, spent_tokens, spent_dollars, spent_nanos,
    held_requests, held_tokens, held_dollars, held_nanos)
  local expires_at_ms, old_spent_requests, old_spent_tokens, old_spent_dollars, old_spent_nanos, old_held_requests,
    old_held_tokens, old_held_dollars, old_held_nanos = struct_unpack(BUCKET_FORMAT, buckets, offset)
  spent_nanos = old_spent_nanos + sign * spent_nanos
  held_nanos = old_held_nanos + sign * held_nanos
  local spent_carry = floor(spent_nanos / NANOS_PER_DOLLAR)
  local held_carry = floor(held_nanos / NANOS_PER_DOLLAR)
  return struct_pack(BUCKET_FORMAT, expires_at_ms,
    old_spent_requests + sign * spent_requests,
    old_spent_tokens + sign * spent_tokens,
    old_spent_dollars + sign * spent_dollars + spent_carry,
    spent_nanos - spent_carry * NANOS_PER_DOLLAR,
    old_held_requests + sign * held_requests,
    old_held_tokens + sign * held_tokens,
    old_held_dollars + sign * held_dollars + held_carry,
    held_nanos - held_carry * NANOS_PER_DOLLAR)
end

local function remove_expired_buckets(window)
  local sum_bucket = window
  local offset = BUCKET_BYTES + 1
  while offset < #window and struct_unpack('<d', window, offset) <= now_ms do
    sum_bucket = add_to_bucket(sum_bucket, 1, -1, select(2, struct_unpack(BUCKET_FORMAT, window, offset)))
    offset = offset + BUCKET_BYTES
  end
  if offset == BUCKET_BYTES + 1 then return window end
  return offset > #window and '' or sum_bucket .. substring(window, offset)
end

-- Returns `window` with the eight amounts in `...` added to the bucket that expires at `expires_at_ms`.
local function post_to_window(window, expires_at_ms, ...)
  if expires_at_ms <= now_ms then return window end
  window = remove_expired_buckets(window)
  if window == '' then window = struct_pack(BUCKET_FORMAT, 0, 0, 0, 0, 0, 0, 0, 0, 0) end
  local offset = #window - BUCKET_BYTES + 1
  while offset > 1 and struct_unpack('<d', window, offset) > expires_at_ms do offset = offset - BUCKET_BYTES end
  local source = window
  local source_offset = offset
  local suffix_offset = offset + BUCKET_BYTES
  if struct_unpack('<d', window, offset) ~= expires_at_ms then
    source = struct_pack(BUCKET_FORMAT, expires_at_ms, 0, 0, 0, 0, 0, 0, 0, 0)
    source_offset = 1
    offset = suffix_offset
  end
  return add_to_bucket(window, 1, 1, ...) .. substring(window, BUCKET_BYTES + 1, offset - 1)
    .. add_to_bucket(source, source_offset, 1, ...) .. substring(window, suffix_offset)
end
