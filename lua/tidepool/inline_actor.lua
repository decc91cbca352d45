-- An actor under isolation = "none": its object lives in the caller's state, in a box.
---@type tidepool.Core
local core = ...

---@class tidepool.ActorBox
---@field name string
---@field pool tidepool.Pool
---@field request? userdata
---@field object any
---@field making tidepool.Future
---@field is_busy? boolean

local inline_actor = {}

---@param box tidepool.ActorBox
---@param fn function
---@param ... any
local function in_turn(box, fn, ...)
  box.is_busy = true
  local _ <close> = setmetatable({}, { __close = function() box.is_busy = false end })
  return fn(...)
end

---@param handle userdata
---@param box tidepool.ActorBox
---@param pool tidepool.Pool
---@param request? userdata
---@param make function
---@param ... any
---@return userdata
function inline_actor.make(handle, box, pool, request, make, ...)
  box.pool, box.request = pool, request
  box.making = pool:with({ name = box.name, retries = 0 }):submit(
    function(...) box.object = core.check_object(in_turn(box, make, ...)) end,
    ...
  )
  return handle
end

---@param box tidepool.ActorBox
---@param method string
---@param ... any
---@return tidepool.Future
function inline_actor.call(box, method, ...)
  local site = core.caller()
  if box.is_busy then
    local message =
      "%sthis call can never start: inline, actor '%s' would have to run it inside another"
    error(core.wrap_error(message:format(site, box.name)))
  end
  return core.submit(box.pool, box.request, function(...)
    local is_made, err = box.making:result()
    if not is_made then
      local ended =
        core.wrap_error(("%sactor '%s' has ended: %s"):format(site, box.name, err.message))
      ended.kind = "closed"
      error(ended)
    end
    local fn = box.object[method]
    if not core.is_callable(fn) then
      error(("%sactor '%s' has no method '%s'"):format(site, box.name, method), 0)
    end
    return in_turn(box, fn, box.object, ...)
  end, ...)
end

---@param box tidepool.ActorBox
function inline_actor.close(box) box.object = nil end

return inline_actor
