-- tidepool.inbox: finished futures for an event loop.
---@type tidepool.Core
local core = ...

---@class tidepool.InboxFields
---@field collector tidepool.Collector
---@field futures table<integer, tidepool.Future>
---@field added integer
---@field count integer

local methods = {}

---@param self tidepool.InboxFields
---@param future tidepool.Future
---@return tidepool.Future
function methods.add(self, future)
  if not core.is_future(future) then
    core.raise_at_caller(("an inbox takes futures (got %s)"):format(type(future)))
  end
  self.collector:add(future, self.added + 1)
  self.added, self.count = self.added + 1, self.count + 1
  self.futures[self.added] = future
  return future
end

---@param self tidepool.InboxFields
---@return tidepool.Future?
function methods.take(self)
  local number = self.collector:take(0)
  if not number then return nil end
  local future = self.futures[number]
  self.futures[number], self.count = nil, self.count - 1
  return future
end

---@param self tidepool.InboxFields
---@return integer
function methods.pollfd(self) return self.collector:descriptor() end

---With `pollfd`, this is what cqueues.poll asks of an object.
---@return string
function methods.events() return "r" end

---@param self tidepool.InboxFields
function methods.close(self)
  self.collector:close()
  self.futures, self.count = {}, 0
end

local metatable = {
  __name = "tidepool.inbox",
  __index = methods,
  __close = methods.close,
  __len = function(self) return self.count end,
}

return {
  ---@return tidepool.InboxFields
  inbox = function()
    return setmetatable({ collector = core.inbox(), futures = {}, added = 0, count = 0 }, metatable)
  end,
}
