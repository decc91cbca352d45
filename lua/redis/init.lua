-- tidepool.redis: a queue, with the calls of a pool.
---@type tidepool.Core, tidepool.redis.Native, fun(name: string): any
local core, _, import = ...
local Client, executor, outcomes = import "client", import "executor", import "outcomes"
local options = core.import "options"

---@type tidepool.ViewClass
local Queue = core.import("view").class_for(executor, "tidepool.queue")
local methods = Queue.methods

---@param queue any
---@return tidepool.redis.Client
local function client_of(queue) return Queue.view_of(queue).target end

---@param id any
---@return string
local function check_id(id)
  if type(id) ~= "string" and math.type(id) ~= "integer" then
    core.raise_at_caller(("a job's id must be a string or an integer (got %s)"):format(type(id)))
  end
  return tostring(id)
end

function methods.future(queue, id)
  local client, text = client_of(queue), check_id(id)
  return client:follow("watch", core.label(text), { text }, { client.watch.client })[1] or nil
end

function methods.retry(queue, id)
  local is_queued = client_of(queue):replace("retry", check_id(id))
  return is_queued and methods.future(queue, id) or nil
end

function methods.forget(queue, id) return client_of(queue):replace("forget", check_id(id)) end

function methods.stats(queue) return (client_of(queue):stats()) end

-- The ids are read first, so that the loop may retry or forget them.
function methods.failed(queue)
  local client = client_of(queue)
  local ids, place = client:call { "ZRANGE", client.keys.failed, 0, -1 }, 0
  return function()
    while place < #ids do
      place = place + 1
      local job = client:call { "HMGET", client.keys:job(ids[place]), "state", "outcome" }
      if job[1] == "failed" then return ids[place], outcomes.to_error(job[2]) end
    end
  end
end

function methods.serve(queue, pool, given)
  local settings = options.check("queue:serve", given)
  if not settings.allow then
    core.raise_at_caller "queue:serve needs the option 'allow': the modules that jobs may name"
  end
  import "worker"(client_of(queue), pool, settings)
end

function methods.close(queue) client_of(queue):close() end

Queue.metatable.__close = methods.close

return {
  ---@param url string
  ---@param given? tidepool.redis.Options
  ---@return tidepool.redis.Queue
  connect = function(url, given)
    local settings = options.check("connect", given, nil, executor)
    local client = Client.new(url, settings.name or "default")
    settings.name = nil
    import "inspection"(client)
    return Queue.new(client, settings)
  end,
}
