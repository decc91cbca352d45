-- Reads a server's URL. No message shows it, since it may hold a password.
---@type tidepool.Core
local core = ...

---@class tidepool.redis.Address
---@field host string or the path of a socket
---@field port? integer
---@field tls boolean
---@field user? string
---@field password? string
---@field database integer
---@field shown string

---@param text? string
---@return string?
local function unescape(text)
  if not text or text == "" then return nil end
  return (text:gsub("%%(%x%x)", function(code) return string.char(tonumber(code, 16)) end))
end

---@param problem string
local function refuse(problem)
  local forms = "redis://[user:password@]host[:port][/db], the same with rediss://, "
    .. "or unix:///path[?db=N]"
  core.raise_at_caller(("the URL %s: it must be %s"):format(problem, forms))
end

---@param url any
---@return tidepool.redis.Address
return function(url)
  if type(url) ~= "string" then refuse("is a " .. type(url)) end
  local scheme, rest = url:match "^%s*(%a+)://(.-)%s*$"
  if scheme ~= "redis" and scheme ~= "rediss" and scheme ~= "unix" then
    refuse "has no known scheme"
  end
  local login, place = rest:match(scheme == "unix" and "^([^/].-)@(/.*)$" or "^(.*)@(.*)$")
  local user, password = (login or ""):match "^([^:]*):(.*)$"
  local host, port, database
  place = place or rest
  if scheme == "unix" then
    host, database = place:match "^([^?]+)%?db=(%d+)$"
    host = unescape(host or place:match "^[^?]+$")
  else
    host, rest = place:match "^%[([%x:.]+)%](.*)$"
    if not host then
      host, rest = place:match "^([%w._-]*)(.*)$"
    end
    port, database = rest:match "^:?(%d*)/?(%d*)$"
    port = port and math.tointeger(tonumber(port) or 6379)
    host = port and port >= 1 and port <= 65535 and (host == "" and "localhost" or host)
  end
  if not host or host:find "\0" then refuse "is malformed" end
  ---@cast host string
  return {
    host = host,
    port = port,
    tls = scheme == "rediss",
    user = unescape(user),
    password = unescape(password or login),
    database = math.tointeger(tonumber(database or "")) or 0,
    shown = core.label(port and ("%s:%d"):format(host, port) or host),
  }
end
