-- A TCP server that hands each connection to a task, which shouts every line back.
--   tidepool examples/echo_server.lua [port [connections]]
local socket = require "socket"
local tidepool = require "tidepool"

---@param client table a LuaSocket connection, which closes with the task's state
local function serve(client)
  client:settimeout(30) -- a task that is blocked in a read cannot be stopped
  for line in function() return (client:receive()) end do
    client:send(line:upper() .. "\n")
  end
end

local listener = assert(socket.bind("127.0.0.1", tonumber(arg[1]) or 0, 128))
print((select(2, listener:getsockname())))
io.stdout:flush()

-- With a full queue, submit waits, and so further clients wait in the listener's backlog.
local pool <close> = tidepool.new { max_workers = 64, queue_limit = 64 }
for _ = 1, tonumber(arg[2]) or math.huge do
  pool:submit(serve, tidepool.move(assert(listener:accept())))
end
