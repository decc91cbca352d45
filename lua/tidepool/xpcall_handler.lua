-- Keeps an xpcall message handler from running on the error that stops a task.
---@type fun(err: any): boolean
local is_stop = ...

---@param handler fun(err: any): any
---@return fun(err: any): any
return function(handler)
  return function(err)
    if is_stop(err) then return err end
    return handler(err)
  end
end
