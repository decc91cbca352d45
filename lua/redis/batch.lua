-- A map's window of jobs in flight, for lua/tidepool/map.lua, as src/bind/map.c is for tasks.
---@type tidepool.Core, tidepool.redis.Native, fun(name: string): any
local core, native, import = ...
local outcomes = import "outcomes"

local DEFAULT_WINDOW, MOST_AT_ONCE, BYTES_AT_ONCE = 512, 128, 1 << 20

---@param client tidepool.redis.Client
---@param submit fun(ids: string[], encoded: string[]): tidepool.Future[]
---@param length? integer
---@param window? integer
---@return tidepool.Batch
return function(client, submit, length, window)
  local inbox, batch = core.inbox(), {}
  local in_flight, ids_of, pulled, finished, delivered_ids = {}, {}, 0, 0, {}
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

  ---Submits items from `next_item` until `last`. An item that cannot be stored has finished.
  ---@return integer?, boolean?, tidepool.Error?
  local function submit_until(last, next_item)
    local first, ids, encoded, bytes, failure = pulled + 1, {}, {}, 0, nil
    while pulled < last and bytes < BYTES_AT_ONCE and not failure do
      pulled = pulled + 1
      local ok, value = pcall(outcomes.check_encoded, "argument", native.encode(next_item(pulled)))
      if ok then
        ids[#ids + 1], encoded[#ids + 1], bytes = client:new_id(), value, bytes + #value
      else
        failure, finished = value, finished + 1
      end
    end
    for place, future in ipairs(#ids > 0 and submit(ids, encoded) or {}) do
      local index = first + place - 1
      in_flight[index], ids_of[index] = future, ids[place]
      inbox:add(future, index)
    end
    if failure then return pulled, false, failure end
  end

  ---@return integer?, boolean?, any
  local function take(deadline)
    local index = inbox:take(deadline)
    if not index then return end
    local ok, value = in_flight[index]:result()
    if ok then delivered_ids[#delivered_ids + 1] = ids_of[index] end
    if #delivered_ids >= MOST_AT_ONCE then forget_delivered() end
    in_flight[index], ids_of[index], finished = nil, nil, finished + 1
    return index, ok, value
  end

  function batch.feed(_, _, item)
    if item ~= nil then
      return submit_until(pulled + 1, function() return item end)
    end
    length = pulled
  end

  function batch.advance(_, _, list, delivered)
    while pulled ~= length and pulled - delivered < window do
      if not list then
        local index, ok, value = take(0) -- an iterator may be slow, so what is ready goes first
        if index then return index, ok, value end
        return false
      end
      local last = math.min(length or #list, delivered + window, pulled + MOST_AT_ONCE)
      -- A round trip is worth a fair number of items.
      if
        last < length
        and last - pulled < math.min(MOST_AT_ONCE, window // 4)
        and finished < pulled
      then
        break
      end
      local index, ok, err = submit_until(last, function(place) return list[place] end)
      if index then return index, ok, err end
    end
    if finished < pulled then return take(core.deadline()) end
  end

  function batch.close()
    inbox:close()
    local is_reachable = not client.is_closed
    for index = pulled, 1, -1 do
      if not next(in_flight) then break end
      is_reachable = is_reachable
        and (not in_flight[index] or pcall(in_flight[index].cancel, in_flight[index]))
      in_flight[index] = nil
    end
    if is_reachable then forget_delivered() end
  end

  return batch
end
