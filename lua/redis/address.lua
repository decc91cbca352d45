-- Reads a server's URL. No message shows it, since it may hold a password.
---@type tidepool.Core
local core = ...

---@class tidepool.redis.Node
---@field host string or the path of a socket
---@field port? integer
---@field is_disconnected? boolean from the Sentinel, which then does not promote it

---@class tidepool.redis.Address
---@field nodes tidepool.redis.Node[] the server, a Cluster's nodes, or the Sentinels
---@field service? string the primary's name among the Sentinels
---@field primary? tidepool.redis.Node as they last said
---@field standbys tidepool.redis.Node[] the replicas that are known to be able to take over
---@field tls? { ca: string?, cert: string?, key: string?, name: string? }
---@field user? string
---@field password? string
---@field sentinel_login? { user: string?, password: string }
---@field database integer
---@field is_durable boolean
---@field shown string

local PARAMETERS = "db durable sentinel_user sentinel_password tls_name"

---@param text? string
---@return string?
local function unescape(text)
  if not text or text == "" then return nil end
  return (text:gsub("%%(%x%x)", function(code) return string.char(tonumber(code, 16)) end))
end

---@param problem string
local function refuse(problem)
  local forms = "redis://[user:password@]host[:port][,host[:port]...][/db], "
    .. "the same with rediss://, unix:///path[?db=N], or "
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
---@param place string between the password and the query
---@return table address, string? database
local function read_place(scheme, place)
  if scheme == "unix" then
    local path = unescape(place)
    if not path or path:find "\0" or place:find "?" then refuse "is malformed" end
    return { nodes = { { host = path } }, shown = path }
  end
  local hosts, rest = place:match "^([^/]*)(.*)$"
  local has_sentinels, nodes, names = scheme:find "sentinel", {}, {}
  for text in (hosts .. ","):gmatch "([^,]*)," do
    local node = read_node(text, has_sentinels and 26379 or 6379)
    nodes[#nodes + 1], names[#names + 1] = node, ("%s:%d"):format(node.host, node.port)
  end
  local address = { nodes = nodes, shown = table.concat(names, ",") }
  if not has_sentinels then return address, rest:match "^/?(%d*)$" or refuse "is malformed" end
  local service, database = rest:match "^/([^/?]+)/?(%d*)$"
  if not service then refuse "lacks the primary's name" end
  address.service, address.shown = unescape(service), address.shown .. "/" .. service
  return address, database
end

---A password may have `?` and `@`, in the login as in the query. So the query starts at the first `?`
---that a parameter's name follows.
---@param rest string
---@return string before, table<string, string> query
local function split_query(rest)
  local query = {}
  for at, name in rest:gmatch "()%?([%a_]+)=" do
    if
      (" %s "):format(PARAMETERS):find(" " .. name .. " ", 1, true)
      or not rest:sub(at --[[@as integer]]):find "@"
    then
      for pair in rest:sub(at + 1):gmatch "[^&]+" do
        local key, value = pair:match "^([%a_]+)=(.*)"
        if not key or not (" %s "):format(PARAMETERS):find(" " .. key .. " ", 1, true) then
          core.raise_at_caller("the URL's query may have only " .. PARAMETERS:gsub(" ", ", "))
        end
        query[key] = unescape(value)
      end
      return rest:sub(1, at - 1), query
    end
  end
  return rest, query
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
  local scheme, whole = url:match "^%s*([%a+]+)://(.-)%s*$"
  if not SCHEMES[scheme] then refuse "has no known scheme" end
  local rest, query = split_query(whole)
  local login, place = rest:match(scheme == "unix" and "^([^/].-)@(/.*)$" or "^(.*)@(.*)$")
  local user, password = (login or ""):match "^([^:]*):(.*)$"
  local address, database = read_place(scheme, place or rest)
  if scheme:find "^rediss" then
    address.tls = { ca = files.ca, cert = files.cert, key = files.key, name = query.tls_name }
  elseif files.ca or files.cert or files.key or query.tls_name then
    core.raise_at_caller "'ca', 'cert', 'key' and 'tls_name' are for a URL with rediss://"
  end
  if not (query.db or "0"):find "^%d+$" then refuse "is malformed" end
  if query.durable and query.durable ~= "yes" and query.durable ~= "no" then
    core.raise_at_caller "durable in the URL's query must be yes or no"
  end
  address.user = unescape(user)
  address.password = unescape(password or login) or address.user and ""
  address.sentinel_login = (query.sentinel_user or query.sentinel_password)
    and { user = query.sentinel_user, password = query.sentinel_password or "" }
  address.database = math.tointeger(tonumber(query.db or database or "")) or 0
  address.is_durable, address.standbys = query.durable ~= "no", {}
  address.shown = core.label(address.shown)
  return address
end
