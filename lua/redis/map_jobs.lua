-- A queue's side of a map: see tidepool.MapTasks.
---@type tidepool.Core, tidepool.redis.Native, fun(name: string): any
local core, native, import = ...
local outcomes = import "outcomes"

---@class tidepool.redis.MapJobs: tidepool.MapTasks
---@field add_encoded fun(self: tidepool.redis.MapJobs, first: integer, encoded: string[], submit: function?)
---@field take fun(self: tidepool.redis.MapJobs, timeout: number?): integer?, boolean?, any, any

local DEFAULT_WINDOW, MOST_AT_ONCE, BYTES_AT_ONCE = 512, 128, 1 << 20

---@param client tidepool.redis.Client
---@param submit fun(ids: string[], encoded: string[]): tidepool.Future[]
---@param window? integer
---@return tidepool.redis.MapJobs
return function(client, submit, window)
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

  ---Submits what has been encoded, as the items from `first` on.
  function jobs.add_encoded(_, first, encoded, other_submit)
    local ids = {}
    for place = 1, #encoded do
      ids[place] = client:new_id()
    end
    for place, future in ipairs(#ids > 0 and (other_submit or submit)(ids, encoded) or {}) do
      local index = first + place - 1
      in_flight[index], ids_of[index] = future, ids[place]
      inbox:add(future, index)
    end
  end

  function jobs.add_list(self, list, first, last)
    local index, encoded, bytes, failure = first - 1, {}, 0, nil
    last = math.min(last, first + MOST_AT_ONCE - 1)
    while index < last and bytes < BYTES_AT_ONCE and not failure do
      index = index + 1
      local ok, value = pcall(outcomes.check_encoded, "argument", native.encode(list[index]))
      if ok then
        encoded[#encoded + 1], bytes = value, bytes + #value
      else
        failure = value
      end
    end
    self:add_encoded(first, encoded)
    return index, failure
  end

  function jobs.add(self, index, item)
    return select(2, self:add_list({ [index] = item }, index, index))
  end

  function jobs.take(_, timeout)
    local index = inbox:take(core.deadline(timeout))
    if not index then return end
    local ok, value, second = in_flight[index]:result()
    if ok then delivered_ids[#delivered_ids + 1] = ids_of[index] end
    if #delivered_ids >= MOST_AT_ONCE then forget_delivered() end
    in_flight[index], ids_of[index] = nil, nil
    return index, ok, value, second
  end

  function jobs.close()
    inbox:close()
    local is_reachable = not client.is_closed
    local indices = {}
    for index in pairs(in_flight) do
      indices[#indices + 1] = index
    end
    table.sort(indices)
    for place = #indices, 1, -1 do -- the newest first, or a worker would start each in turn
      local future = in_flight[indices[place]]
      is_reachable = is_reachable and pcall(future.cancel, future)
    end
    if is_reachable then forget_delivered() end
  end

  return jobs
end
