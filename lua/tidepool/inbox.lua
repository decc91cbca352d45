-- tidepool.inbox: finished futures for an event loop.
---@type tidepool.Core
local core = ...

---@class tidepool.InboxFields
---@field collector tidepool.Collector
---@field futures table<integer, tidepool.Future>
---@field added integer
---@field count integer

---cqueues goes on watching a descriptor after a poll, and fails or sleeps for ever if that is closed
---behind its back.
local loan_metatable = {}

function loan_metatable.__gc(loan)
  local cqueues = package and package.loaded.cqueues
  if loan.descriptor and type(cqueues) == "table" then cqueues.cancel(loan.descriptor) end
  loan.descriptor = nil
end

---A loan is younger than its owner, so it is finalized first.
---@type table<any, table>
local loans = setmetatable({}, { __mode = "k" })

---@param owner any the handle that closes it
---@param descriptor integer
---@return integer descriptor
local function lend_descriptor(owner, descriptor)
  loans[owner] = loans[owner]
    or setmetatable({ owner = owner, descriptor = descriptor }, loan_metatable)
  return descriptor
end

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
function methods.pollfd(self)
  local collector = self.collector
  return lend_descriptor(collector, collector:descriptor())
end

---With `pollfd`, this is what cqueues.poll asks of an object.
---@return string
function methods.events() return "r" end

---@param self tidepool.InboxFields
function methods.close(self)
  if loans[self.collector] then loan_metatable.__gc(loans[self.collector]) end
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
  lend_descriptor = lend_descriptor,
  ---@return tidepool.InboxFields
  inbox = function()
    return setmetatable({ collector = core.inbox(), futures = {}, added = 0, count = 0 }, metatable)
  end,
}
