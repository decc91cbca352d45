-- A queue's side of a map: see tidepool.MapTasks.
---@type tidepool.Core, tidepool.redis.Native, fun(name: string): any
local core, native, import = ...
local outcomes = import "outcomes"

local DEFAULT_WINDOW, MOST_AT_ONCE, BYTES_AT_ONCE = 512, 128, 1 << 20

---@param client tidepool.redis.Client
---@param submit fun(ids: string[], encoded: string[]): tidepool.Future[]
---@param window? integer
---@return tidepool.MapTasks
return function(client, submit, window)
  local inbox, jobs = core.inbox(), {}
  local in_flight, ids_of, newest, delivered_ids = {}, {}, 0, {}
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

  function jobs.add_list(_, list, first, last)
    local ids, encoded, bytes, failure = {}, {}, 0, nil
    newest, last = first - 1, math.min(last, first + MOST_AT_ONCE - 1)
    while newest < last and bytes < BYTES_AT_ONCE and not failure do
      newest = newest + 1
      local ok, value = pcall(outcomes.check_encoded, "argument", native.encode(list[newest]))
      if ok then
        ids[#ids + 1], encoded[#ids + 1], bytes = client:new_id(), value, bytes + #value
      else
        failure = value
      end
    end
    for place, future in ipairs(#ids > 0 and submit(ids, encoded) or {}) do
      local index = first + place - 1
      in_flight[index], ids_of[index] = future, ids[place]
      inbox:add(future, index)
    end
    return newest, failure
  end

  function jobs.add(self, index, item)
    return select(2, self:add_list({ [index] = item }, index, index))
  end

  function jobs.take(_, timeout)
    local index = inbox:take(core.deadline(timeout))
    if not index then return end
    local ok, value = in_flight[index]:result()
    if ok then delivered_ids[#delivered_ids + 1] = ids_of[index] end
    if #delivered_ids >= MOST_AT_ONCE then forget_delivered() end
    in_flight[index], ids_of[index] = nil, nil
    return index, ok, value
  end

  function jobs.close()
    inbox:close()
    local is_reachable = not client.is_closed
    for index = newest, 1, -1 do
      if not next(in_flight) then break end
      is_reachable = is_reachable
        and (not in_flight[index] or pcall(in_flight[index].cancel, in_flight[index]))
      in_flight[index] = nil
    end
    if is_reachable then forget_delivered() end
  end

  return jobs
end
