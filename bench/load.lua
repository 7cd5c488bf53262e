-- The wrk script for load.py. It starts requests for `seconds`, waits for all responses, and prints "finished".
local ffi = require("ffi")
ffi.cdef("int clock_gettime(int clock, long time[2]);")
local CLOCK_MONOTONIC = 1
local timespec = ffi.new("long[2]")

local function get_time()
  ffi.C.clock_gettime(CLOCK_MONOTONIC, timespec)
  return tonumber(timespec[0]) + tonumber(timespec[1]) / 1e9
end

local requests = {}
local started_count = 0
local idle_count = 0
local seconds
local deadline
local connection_count
local serial
local serial_count
local serial_digits

-- The file contains complete HTTP requests, each terminated by byte 1. Byte 2 is the placeholder for a serial number.
function init(args)
  local request_path = args[1]
  seconds = tonumber(args[2])
  connection_count = tonumber(args[3])
  serial = tonumber(args[4])
  serial_count = tonumber(args[5])
  serial_digits = args[6]
  for prefix, placeholder, suffix in io.open(request_path):read("*a"):gmatch("([^\1\2]*)(\2?)([^\1]*)\1") do
    table.insert(requests, { prefix, placeholder ~= "" and suffix })
  end
end

function request()
  serial = serial + 1
  local prefix, suffix = unpack(requests[serial % #requests + 1])
  return suffix and prefix .. ("%0" .. serial_digits .. ".0f"):format(serial % serial_count) .. suffix or prefix
end

function delay()
  if started_count < connection_count then
    deadline = get_time() + seconds
  end
  if started_count < connection_count or get_time() < deadline then
    started_count = started_count + 1
    return 0
  end
  idle_count = idle_count + 1
  if idle_count == connection_count then
    print("finished")
    io.flush()
  end
  return 1e9
end
