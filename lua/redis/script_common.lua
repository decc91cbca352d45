-- What all the scripts of scripts.lua start with: the steps by which a job changes its state. It is in
-- Lua 5.1, runs on the server's clock, and touches only the keys that the script was given.
return [=[
local READY, DELAYED, FAILED, COUNTS, CONSUMERS, SETTINGS, RANKED, TAKEN, LINES, HELD, EDGES, ENDED, NONE = unpack(KEYS, 1, 13)
local FIRST_JOB, PREFIX, GROUP, LARGEST_NOTICE, BRIEF, VERSION = 14, READY:sub(1, -6), 'workers', 8192, 1000, 3
local call, clock, sequence, wakes, tallies, notices = redis.call, nil, nil, false, {}, {}
local acknowledged = { [READY] = {}, [TAKEN] = {} }

local function microseconds()
  if not clock then
    local time = call('TIME')
    clock = time[1] * 1e6 + time[2]
  end
  return clock
end

local function now() return math.floor(microseconds() / 1000) end

-- '%d' has only 32 bits on some servers.
local function whole(number) return string.format('%.0f', number) end
local function counter(text) return text == '1' and 1 or text and #text < 10 and text:find('^%d+$') and tonumber(text) or 0 end
local function id_of(key) return key:sub(#PREFIX + 5) end
local function is_over(state) return state == 'done' or state == 'failed' or state == 'cancelled' end

-- A key of another type reads as a job with no fields.
local function read(key, ...)
  local fields = redis.pcall('HMGET', key, ...)
  return unpack(fields.err and {} or fields)
end

-- At maxmemory a script may go on writing if its first write frees memory, as DEL can. On a replica,
-- whose answers may be out of date, it fails.
local function work_even_if_full() call('DEL', NONE) end

-- An entry of `taken` has a "t" before its id.
local function stream_of(entry)
  if entry:byte() == 116 then return TAKEN, entry:sub(2) end
  return READY, entry
end

local function acknowledge(entry)
  local stream, id = stream_of(entry or '')
  if id:find('^%d+%-%d+$') then table.insert(acknowledged[stream], id) end
end

-- A time of arrival that no other job has, and that sorts as text.
local function next_place()
  sequence = math.max((sequence or tonumber(call('HGET', COUNTS, 'sequence')) or 0) + 1, microseconds())
  return string.format('%017.0f', sequence)
end

-- The members of a sorted set that start with `prefix` and then a digit.
local function starting_with(set, prefix, count)
  return call('ZRANGE', set, '[' .. prefix, '(' .. prefix .. ':', 'BYLEX', 'LIMIT', 0, count)
end

local function prefix_for(text) return #text .. ':' .. text .. ':' end

-- While any job is ranked, each consumer that takes its fill wakes the next, so only the first needs to.
local has_ranked
local function rank(priority, place, id)
  wakes, has_ranked = wakes or not has_ranked and call('EXISTS', RANKED) == 0, true
  call('ZADD', RANKED, whole(0 - (tonumber(priority) or 0)), place .. ':' .. id)
end

local function turn_of(key, line, place, priority)
  return prefix_for(line) .. place .. ':' .. (priority or 0) .. ':' .. id_of(key)
end

-- Takes a job out of its key's line, and lets the next go ahead if that waits only for its turn.
local function leave_line(key, line, place, priority)
  local prefix, turn = prefix_for(line), turn_of(key, line, place, priority)
  local first, second = unpack(starting_with(LINES, prefix, 2))
  call('ZREM', LINES, turn)
  if first ~= turn then
    call('ZREM', HELD, turn)
  elseif second and call('ZREM', HELD, second) == 1 then
    local its_place, its_priority, id = second:match('^(%d+):([^:]*):(.*)', #prefix + 1)
    rank(its_priority, its_place, id)
  end
end

local function join_line(key, line, priority, place)
  if line then call('ZADD', LINES, 0, turn_of(key, line, place, priority)) end
end

local function enqueue_ranked(key, line, priority, place)
  if not place then
    place = next_place()
    call('HSET', key, 'place', place)
    join_line(key, line, priority, place)
  end
  local turn = line and turn_of(key, line, place, priority)
  if turn and starting_with(LINES, prefix_for(line), 1)[1] ~= turn then
    call('ZADD', HELD, whole(now()), turn)
  else
    rank(priority, place, id_of(key))
  end
end

-- A plain job that is handed back from an entry is ranked by when it first came.
local function enqueue(key, handed_back)
  local line, priority, place = read(key, 'key', 'priority', 'place')
  if handed_back and not (place or line or priority) then
    place = string.format('%017.0f', (tonumber(handed_back:match('%d+')) or 0) * 1000)
    call('HSET', key, 'place', place)
  end
  if line or priority or handed_back then
    call('HSET', key, 'state', 'queued', 'entry', '')
    return enqueue_ranked(key, line, priority, place)
  end
  call('HSET', key, 'state', 'queued', 'entry', call('XADD', READY, '*', 'job', id_of(key)))
end

local function delay(key, milliseconds)
  call('ZADD', DELAYED, whole(now() + milliseconds), id_of(key))
  wakes = wakes or call('ZRANGE', DELAYED, 0, 0)[1] == id_of(key)
end

local function expire(key, keep)
  if keep and #keep < 16 and keep:find('^%d+$') then call('PEXPIRE', key, keep) end
end

local CONCLUDING = { 'keep', 'clients', 'key', 'priority', 'place', 'awaited' }

local function conclude_with(key, state, outcome, keep, clients, line, priority, place, is_awaited)
  local id = id_of(key)
  if place then call('HDEL', key, 'place') end
  if place and line then leave_line(key, line, place, priority) end
  if place and state ~= 'done' then call('ZREM', RANKED, place .. ':' .. id) end
  if is_awaited then
    call('ZADD', ENDED, whole(now()), id)
    wakes = true
  end
  if state == 'failed' then
    call('ZADD', FAILED, whole(now()), id)
    call('HSET', key, 'state', state, 'outcome', outcome)
  else
    call('HSET', key, 'state', state, 'outcome', outcome, 'arguments', '')
    if not is_awaited then expire(key, keep) end
  end
  tallies[state] = (tallies[state] or 0) + 1
  -- A large outcome is left for clients to ask for, unless it may expire before they can.
  local is_sent = #outcome <= LARGEST_NOTICE or state ~= 'failed' and (tonumber(keep) or BRIEF) < BRIEF
  for client in (clients or ''):gmatch('%S+') do
    local list = notices[client] or {}
    local last = #list
    notices[client] = list
    list[last + 1], list[last + 2], list[last + 3] = id, state, is_sent and outcome
  end
end

local function conclude(key, state, outcome) conclude_with(key, state, outcome, read(key, unpack(CONCLUDING))) end

local function fail(key, kind, message) conclude(key, 'failed', cmsgpack.pack({ kind, message })) end

local function cancel(key, token)
  call('ZREM', DELAYED, id_of(key))
  acknowledge((read(key, 'entry')))
  conclude(key, 'cancelled', token)
end

-- Its outcome must be passed on before anything replaces or deletes it.
local function is_still_needed(key) return call('ZSCORE', ENDED, id_of(key)) end

local function finish(result)
  -- An entry with no job wakes a consumer, which then looks at what has changed.
  if wakes then
    acknowledge(call('HGET', COUNTS, 'wake') or '')
    call('HSET', COUNTS, 'wake', call('XADD', READY, '*', 'wake', ''))
  end
  for stream, ids in pairs(acknowledged) do
    if #ids > 0 then
      call('XACK', stream, GROUP, unpack(ids))
      call('XDEL', stream, unpack(ids))
    end
  end
  if sequence then call('HSET', COUNTS, 'sequence', whole(sequence)) end
  for state, count in pairs(tallies) do call('HINCRBY', COUNTS, state, count) end
  for client, list in pairs(notices) do redis.pcall('PUBLISH', PREFIX .. client, cmsgpack.pack(list)) end
  return result
end
]=]
