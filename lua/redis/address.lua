-- Reads a server's URL. No message shows it, since it may hold a password.
---@type tidepool.Core
local core = ...

---@class tidepool.redis.Node
---@field host string or the path of a socket
---@field port? integer

---@class tidepool.redis.Address: tidepool.redis.Node
---@field sentinels? tidepool.redis.Node[]
---@field service? string the primary's name among them
---@field tls? { ca: string?, cert: string?, key: string? }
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
    .. "unix:///path[?db=N], or "
    .. "redis+sentinel://[user:password@]host[:port][,host[:port]...]/name[/db]"
  core.raise_at_caller(("the URL %s: it must be %s"):format(problem, forms))
end

---@param text string
---@param usual_port integer
---@return tidepool.redis.Node
local function read_node(text, usual_port)
  local host, port = text:match "^%[([%x:.]+)%]:?(%d*)$"
  if not host then
    host, port = text:match "^([%w._-]*):?(%d*)$"
  end
  port = port and math.tointeger(tonumber(port) or usual_port)
  if not port or port < 1 or port > 65535 then refuse "is malformed" end
  return { host = host == "" and "localhost" or host, port = port }
end

---@param scheme string
---@param place string what follows the password
---@return table address, string? database
local function read_place(scheme, place)
  if scheme == "unix" then
    local path, database = place:match "^([^?]+)%?db=(%d+)$"
    path = unescape(path or place:match "^[^?]+$")
    if not path or path:find "\0" then refuse "is malformed" end
    return { host = path, shown = path }, database
  end
  local hosts, rest = place:match "^([^/]*)(.*)$"
  if not scheme:find "sentinel" then
    local node = read_node(hosts, 6379)
    local address =
      { host = node.host, port = node.port, shown = ("%s:%d"):format(node.host, node.port) }
    return address, rest:match "^/?(%d*)$" or refuse "is malformed"
  end
  local service, database = rest:match "^/([^/]+)/?(%d*)$"
  if not service then refuse "lacks the primary's name" end
  local sentinels = {}
  for text in (hosts .. ","):gmatch "([^,]*)," do
    sentinels[#sentinels + 1] = read_node(text, 26379)
  end
  return { sentinels = sentinels, service = unescape(service), shown = hosts .. "/" .. service },
    database
end

local SCHEMES = {
  redis = true,
  rediss = true,
  unix = true,
  ["redis+sentinel"] = true,
  ["rediss+sentinel"] = true,
}

---@param url any
---@param files { ca: string?, cert: string?, key: string? }
---@return tidepool.redis.Address
return function(url, files)
  if type(url) ~= "string" then refuse("is a " .. type(url)) end
  local scheme, rest = url:match "^%s*([%a+]+)://(.-)%s*$"
  if not SCHEMES[scheme] then refuse "has no known scheme" end
  local login, place = rest:match(scheme == "unix" and "^([^/].-)@(/.*)$" or "^(.*)@(.*)$")
  local user, password = (login or ""):match "^([^:]*):(.*)$"
  local address, database = read_place(scheme, place or rest)
  address.tls = scheme:find "^rediss" and { ca = files.ca, cert = files.cert, key = files.key }
    or nil
  if not address.tls and (files.ca or files.cert or files.key) then
    core.raise_at_caller "options 'ca', 'cert' and 'key' are for a URL that starts with rediss://"
  end
  address.user = unescape(user)
  address.password = unescape(password or login) or address.user and ""
  address.database = math.tointeger(tonumber(database or "")) or 0
  address.shown = core.label(address.shown)
  return address
end
