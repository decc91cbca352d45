-- A queue's side of a map: see tidepool.MapTasks.
---@type tidepool.Core, tidepool.redis.Native, fun(name: string): any
local core, _, import = ...
local outcomes = import "outcomes"

---@class tidepool.redis.MapJobs: tidepool.MapTasks
---@field add_encoded fun(self: tidepool.redis.MapJobs, index: integer, bytes: string, submit: function?, failure: string?)
---@field take fun(self: tidepool.redis.MapJobs, timeout: number?): integer?, boolean?, any, any

local DEFAULT_WINDOW, MOST_AT_ONCE, BYTES_AT_ONCE = 512, 128, 1 << 20

---@param client tidepool.redis.Client
---@param submit fun(ids: string[], encoded: string[], particulars: tidepool.redis.Particulars): tidepool.Future[]
---@param window? integer
---@param id_of? function of an item. Such jobs are kept, and go on after the map
---@return tidepool.redis.MapJobs
return function(client, submit, window, id_of)
  local inbox, jobs = core.inbox(), {}
  local in_flight, ids_of, delivered_ids = {}, {}, {}
  window = window or DEFAULT_WINDOW

  -- Nobody could ask for an item's result again, so it need not fill the server.
  local function forget_delivered()
    local words = { "UNLINK" }
    for place, id in ipairs(delivered_ids) do
      words[place + 1] = client.keys:job(id)
    end
    delivered_ids = {}
    if #words > 1 then client.server:try(words) end
  end

  -- A round trip is worth a fair number of items.
  function jobs.shape() return window, math.min(MOST_AT_ONCE, window // 4) end

  local function follow(first, ids, futures)
    for place, future in ipairs(futures) do
      local index = first + place - 1
      in_flight[index], ids_of[index] = future, ids[place]
      inbox:add(future, index)
    end
  end

  local function new_id(item)
    if not id_of then return client:new_id() end
    local id = id_of(item)
    if not (type(id) == "string" and #id <= 1024 or math.type(id) == "integer") then
      core.raise_at_caller(
        ("the function of option 'id' must return a string or an integer (got %s)"):format(type(id))
      )
    end
    return tostring(id)
  end

  function jobs.add_encoded(_, index, bytes, other_submit, failure)
    local ids = { client:new_id() }
    follow(
      index,
      ids,
      (other_submit or submit)(ids, { bytes }, { index = index, failure = failure })
    )
  end

  local function add_items(list, first, last, key)
    local index, ids, encoded, bytes, failure = first - 1, {}, {}, 0, nil
    while index < last and bytes < BYTES_AT_ONCE and not failure do
      index = index + 1
      local item = list[index]
      local ok, value = pcall(outcomes.check_encoded, "argument", outcomes.encode(item))
      if ok then
        ids[#ids + 1], encoded[#ids + 1], bytes = new_id(item), value, bytes + #value
      else
        failure = value
      end
    end
    if #ids > 0 then follow(first, ids, submit(ids, encoded, { key = key, index = first })) end
    return index, failure
  end

  function jobs.add_list(_, list, first, last)
    return add_items(list, first, math.min(last, first + MOST_AT_ONCE - 1))
  end

  function jobs.add(_, index, item, key)
    return select(2, add_items({ [index] = item }, index, index, key))
  end

  function jobs.take(_, timeout)
    local index = inbox:take(core.deadline(timeout))
    if not index then return end
    local ok, value, second = in_flight[index]:result()
    if ok and not id_of then delivered_ids[#delivered_ids + 1] = ids_of[index] end
    if #delivered_ids >= MOST_AT_ONCE then forget_delivered() end
    in_flight[index], ids_of[index] = nil, nil
    return index, ok, value, second
  end

  function jobs.close()
    inbox:close()
    local is_reachable = not client.is_closed
    local indices = {}
    for index in pairs(id_of and {} or in_flight) do
      indices[#indices + 1] = index
    end
    table.sort(indices)
    for place = #indices, 1, -1 do -- the newest first, or a consumer would start each in turn
      local future = in_flight[indices[place]]
      is_reachable = is_reachable and pcall(future.cancel, future)
    end
    if is_reachable then forget_delivered() end
  end

  return jobs
end
