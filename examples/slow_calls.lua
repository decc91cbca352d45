-- Makes 200 calls to a slow server, at most 32 at once, with a timeout and retries.
local socket = require "socket"
local tidepool = require "tidepool"

---Doubles a number after 50 ms, but never answers the first call for a multiple of 25.
---@param ports tidepool.Channel
local function serve(ports)
  local listener, clients, ignored = assert(socket.bind("127.0.0.1", 0, 128)), {}, {}
  listener:settimeout(0.005)
  ports:send((select(2, listener:getsockname())))
  while true do
    local client = listener:accept()
    local number = client and tonumber((client:receive()))
    if number and number % 25 == 0 and not ignored[number] then
      ignored[number] = client
    elseif number then
      clients[#clients + 1] = { socket = client, answer = 2 * number, due = tidepool.now() + 0.05 }
    end
    while clients[1] and clients[1].due <= tidepool.now() do
      local due = table.remove(clients, 1)
      due.socket:send(due.answer .. "\n")
      due.socket:close()
    end
  end
end

local ports = tidepool.channel()
local server = tidepool.single():submit(serve, ports)
local port = assert(ports:receive(10))

---@param number integer
---@return number?, string?
local function call(number)
  local connection = assert(socket.connect("127.0.0.1", port))
  connection:send(number .. "\n")
  -- A task inside C code cannot be stopped, so it waits in short turns.
  connection:settimeout(0.02)
  local line, why, partial
  repeat
    line, why, partial = connection:receive("*l", partial)
  until why ~= "timeout"
  return tonumber(line), why
end

local numbers, sum = {}, 0
for number = 1, 200 do
  numbers[number] = number
end
local pool <close> =
  tidepool.new { max_workers = 32, timeout = 0.5, retries = 5, retry_delay = 0.01 }
for _, answer in ipairs(pool:map(call, numbers)) do
  sum = sum + answer
end
server:cancel()
print(("sum %d, with at most %d calls at once"):format(sum, pool:stats().peak_workers))
