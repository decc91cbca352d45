-- A worker's way to the server, which can be cut without a word to either side.
local programs = require "programs"

local links = {}

local function run(...) assert(os.execute(string.format(...))) end

-- `make soak` has given this process a network of its own, if the system allows that.
local has_namespaces = os.getenv "OWN_NETWORK"
links.kind = has_namespaces and "network namespaces" or "a proxy"
links.server_flags = has_namespaces and "--port 6379 --protected-mode no" or ""

local function by_namespace(number)
  local holder = programs.start "unshare -n sh -c 'echo ready; exec sleep infinity'"
  programs.await(function() return holder:output():find "ready" end, "a namespace")
  local inside, near = ("nsenter -t %d -n "):format(holder.id), "near" .. number
  run("ip link add %s type veth peer name far netns %d", near, holder.id)
  run("ip address add 192.168.%d.1/24 dev %s && ip link set %s up", number, near, near)
  run("%s ip address add 192.168.%d.2/24 dev far && %s ip link set far up", inside, number, inside)
  return {
    program = holder,
    prefix = inside,
    url = ("redis://192.168.%d.1"):format(number),
    cut = function() run("ip link set %s down", near) end,
    mend = function() run("ip link set %s up", near) end,
  }
end

local function by_proxy(number, server)
  local path = server.folder .. "/proxy" .. number
  local command = "setsid socat UNIX-LISTEN:%s,fork UNIX-CONNECT:%s"
  local proxy = programs.start(command:format(path, server.path))
  return {
    program = proxy,
    prefix = "",
    url = "unix://" .. path,
    cut = function() run("kill -STOP -%d", proxy.id) end,
    mend = function() run("kill -CONT -%d", proxy.id) end,
  }
end

links.open = has_namespaces and by_namespace or by_proxy

return links
