-- The scripts that change a queue, each in one step, on the server's clock. They are in Lua 5.1, and
-- docs/queue-format.md describes what they keep.
--
-- Each gets the queue's own keys, and then those of its jobs. It is safe to repeat after a lost reply.

local COMMON = [=[
local READY, DELAYED, FAILED, COUNTS, WORKERS, FIRST_JOB = KEYS[1], KEYS[2], KEYS[3], KEYS[4], KEYS[5], 6
local PREFIX, GROUP, LARGEST_NOTICE, VERSION = READY:sub(1, -6), 'workers', 8192, 2
local call, time, tallies, notices, acknowledged = redis.call, nil, {}, {}, {}

local function now()
  if not time then
    local clock = call('TIME')
    time = clock[1] * 1000 + math.floor(clock[2] / 1000)
  end
  return time
end

local function whole(number) return string.format('%d', number) end
local function counter(text) return text and text:find('^%d%d?%d?%d?%d?%d?%d?%d?%d?$') and tonumber(text) or 0 end
local function id_of(key) return key:sub(#PREFIX + 5) end
local function is_over(state) return state == 'done' or state == 'failed' or state == 'cancelled' end

-- A key of another type reads as a job with no fields.
local function read(key, ...)
  local fields = redis.pcall('HMGET', key, ...)
  return unpack(fields.err and {} or fields)
end

-- At maxmemory a script may go on writing if its first write frees memory, as DEL can.
local function work_even_if_full() call('DEL', PREFIX .. 'none') end

local function enqueue(key)
  call('HSET', key, 'state', 'queued', 'entry', call('XADD', READY, '*', 'job', id_of(key)))
end

-- An entry with no job wakes a worker, which then learns when the first delay ends.
local function delay(key, milliseconds)
  call('ZADD', DELAYED, whole(now() + milliseconds), id_of(key))
  if call('ZRANGE', DELAYED, 0, 0)[1] == id_of(key) then
    local former = call('HGET', COUNTS, 'wake')
    if former then acknowledged[#acknowledged + 1] = former end
    call('HSET', COUNTS, 'wake', call('XADD', READY, '*', 'wake', ''))
  end
end

local function conclude(key, state, outcome, keep, clients)
  call('HSET', key, 'state', state, 'outcome', outcome)
  if state == 'failed' then
    call('ZADD', FAILED, whole(now()), id_of(key))
  else
    call('HDEL', key, 'arguments')
    if keep and #keep < 16 and keep:find('^%d+$') then call('PEXPIRE', key, keep) end
  end
  tallies[state] = (tallies[state] or 0) + 1
  for client in (clients or ''):gmatch('%S+') do
    local list = notices[client] or {}
    notices[client] = list
    list[#list + 1], list[#list + 2], list[#list + 3] = id_of(key), state, #outcome <= LARGEST_NOTICE and outcome
  end
end

local function fail(key, kind, message)
  conclude(key, 'failed', cmsgpack.pack({ kind, message }), nil, (read(key, 'clients')))
end

local function finish(result)
  if #acknowledged > 0 then
    call('XACK', READY, GROUP, unpack(acknowledged))
    call('XDEL', READY, unpack(acknowledged))
  end
  for state, count in pairs(tallies) do call('HINCRBY', COUNTS, state, count) end
  for client, list in pairs(notices) do redis.pcall('PUBLISH', PREFIX .. client, cmsgpack.pack(list)) end
  return result
end

-- Gives the job's state and outcome, or false. The client is told when it ends.
local function watch(key, client)
  local state, outcome, clients = read(key, 'state', 'outcome', 'clients')
  if not state and call('EXISTS', key) == 0 then return false end
  if not is_over(state) and not (clients or ''):find(client, 1, true) then
    work_even_if_full()
    redis.pcall('HSET', key, 'clients', (clients and clients .. ' ' or '') .. client)
  end
  return { state or 'queued', outcome or false }
end
]=]

local scripts = {}

-- (client, function, options, keep, delay, version, arguments...) Gives, for each job, what `watch` does if it
-- was there already.
scripts.submit = [=[
local client, milliseconds, found = ARGV[1], tonumber(ARGV[5]), {}
for place = FIRST_JOB, #KEYS do
  local key, entry = KEYS[place], ''
  found[#found + 1] = call('EXISTS', key) == 1 and watch(key, client)
  if not found[#found] then
    if milliseconds > 0 then delay(key, milliseconds) else entry = call('XADD', READY, '*', 'job', id_of(key)) end
    call('HSET', key, 'version', ARGV[6], 'state', milliseconds > 0 and 'scheduled' or 'queued', 'entry', entry,
      'function', ARGV[2], 'arguments', ARGV[place + 1], 'options', ARGV[3], 'keep', ARGV[4], 'clients', client)
  end
end
return finish(found)
]=]

-- (client)
scripts.watch = [=[
local found = {}
for place = FIRST_JOB, #KEYS do found[#found + 1] = watch(KEYS[place], ARGV[1]) end
return found
]=]

-- (token) Gives 1 if this call, or one with its token, cancelled the job.
scripts.cancel = [=[
local key = KEYS[FIRST_JOB]
local state, entry, keep, clients, outcome = read(key, 'state', 'entry', 'keep', 'clients', 'outcome')
if not state or is_over(state) then return state == 'cancelled' and outcome == ARGV[1] and 1 or 0 end
call('ZREM', DELAYED, id_of(key))
if entry and entry:find('^%d+%-%d+$') then acknowledged[1] = entry end
conclude(key, 'cancelled', ARGV[1], keep, clients)
return finish(1)
]=]

scripts.retry = [=[
local key = KEYS[FIRST_JOB]
if read(key, 'state') ~= 'failed' then return 0 end
enqueue(key)
call('HDEL', key, 'outcome', 'retries_used', 'losses', 'clients')
return call('ZREM', FAILED, id_of(key)) and 1
]=]

-- Deletes those that are over, and gives how many.
scripts.forget = [=[
local count = 0
for place = FIRST_JOB, #KEYS do
  local state = read(KEYS[place], 'state')
  if state == 'failed' or not state then call('ZREM', FAILED, id_of(KEYS[place])) end
  if is_over(state) then count = count + call('DEL', KEYS[place]) end
end
return count
]=]

scripts.stats = [=[
local counts = call('HMGET', COUNTS, 'done', 'failed', 'cancelled', 'wake')
local pending = redis.pcall('XPENDING', READY, GROUP)
local active, waiting = pending.err and 0 or pending[1], call('XLEN', READY)
if counts[4] and #call('XRANGE', READY, counts[4], counts[4]) > 0 then
  waiting = waiting - 1
  if active > 0 then active = active - #call('XPENDING', READY, GROUP, counts[4], counts[4], 1) end
end
return { call('ZRANGE', WORKERS, whole(now()), '+inf', 'BYSCORE'), waiting - active, call('ZCARD', DELAYED), active,
  tonumber(counts[1]) or 0, tonumber(counts[2]) or 0, tonumber(counts[3]) or 0 }
]=]

-- (worker, most bytes, an entry for each job..., entries with no job...) Gives for each job its fields,
-- or its version if that is newer, or false. The entry and the worker are the fence: only the worker
-- that has the job's present entry can end it.
scripts.claim = [=[
work_even_if_full()
local worker, claimed = ARGV[1], {}
for place = FIRST_JOB, #KEYS do
  local key, entry, answer = KEYS[place], ARGV[place - FIRST_JOB + 3], false
  local version, state, current, owner, name, arguments, options, used =
    read(key, 'version', 'state', 'entry', 'worker', 'function', 'arguments', 'options', 'retries_used')
  local is_current = not current or current == entry
  if counter(version) > VERSION then
    call('ZADD', DELAYED, whole(now() + 5000), id_of(key))
    answer = counter(version)
  elseif is_over(state) or not is_current then
    answer = false
  elseif (version ~= '1' and version ~= '2') or not name or not (state == 'queued' or state == 'running') then
    if call('TYPE', key).ok == 'hash' then fail(key, 'transfer', 'the job lacks a valid version, state or function') end
  elseif #name + #(arguments or '') + #(options or '') > ARGV[2] + 4096 then
    fail(key, 'transfer', 'the job is past the limit of 16 MiB')
  else
    call('HSET', key, 'state', 'running', 'worker', worker, 'entry', entry)
    answer = { name, arguments or '\144', options or '\144', counter(used) }
  end
  if type(answer) ~= 'table' then acknowledged[#acknowledged + 1] = entry end
  claimed[#claimed + 1] = answer
end
for place = #KEYS - FIRST_JOB + 4, #ARGV do acknowledged[#acknowledged + 1] = ARGV[place] end
return finish(claimed)
]=]

-- (worker, and for each job: its entry, what is to happen, and the outcome or the delay)
scripts.report = [=[
work_even_if_full()
for place = FIRST_JOB, #KEYS do
  local key, at = KEYS[place], (place - FIRST_JOB) * 3 + 2
  local entry, action, detail = ARGV[at], ARGV[at + 1], ARGV[at + 2]
  local state, current, owner, keep, clients, used = read(key, 'state', 'entry', 'worker', 'keep', 'clients', 'retries_used')
  local is_mine = state == 'running' and current == entry and owner == ARGV[1]
  -- A server that lost its latest writes has delivered the entry again, while the job still ran here.
  local was_rolled_back = state == 'queued' and (not current or current == entry)
  if is_mine or was_rolled_back or current ~= entry then acknowledged[#acknowledged + 1] = entry end
  if was_rolled_back then
    enqueue(key)
  elseif is_mine and (action == 'done' or action == 'failed') then
    conclude(key, action, detail, keep, clients)
  elseif is_mine then
    if action == 'retry' then call('HSET', key, 'retries_used', counter(used) + 1, 'state', 'scheduled', 'entry', '') end
    if tonumber(detail) > 0 then delay(key, tonumber(detail)) else enqueue(key) end
  end
end
return finish(1)
]=]

-- (worker, lease, whether to look for dead workers, an entry for each job) Gives the places of the jobs
-- that are no longer its own, the time until the first delay ends, and workers that seem dead.
scripts.beat = [=[
local worker, lost, dead = ARGV[1], {}, {}
work_even_if_full()
call('ZADD', WORKERS, whole(now() + ARGV[2]), worker)
for place = FIRST_JOB, #KEYS do
  local state, current, owner = read(KEYS[place], 'state', 'entry', 'worker')
  if state ~= 'running' or owner ~= worker or current ~= ARGV[place - FIRST_JOB + 4] then
    lost[#lost + 1] = place - FIRST_JOB + 1
  end
end
if ARGV[3] == '1' then
  local pending, leases, known = redis.pcall('XPENDING', READY, GROUP), call('ZRANGE', WORKERS, 0, -1, 'WITHSCORES'), {}
  if pending.err then
    call('XGROUP', 'CREATE', READY, GROUP, 0, 'MKSTREAM')
    pending = {}
  end
  for place = 1, #leases, 2 do
    known[leases[place]] = true
    if tonumber(leases[place + 1]) < now() then dead[#dead + 1] = leases[place] end
  end
  for _, consumer in ipairs(pending[4] or {}) do
    if not known[consumer[1]] then dead[#dead + 1] = consumer[1] end
  end
end
local first = call('ZRANGE', DELAYED, 0, 0, 'WITHSCORES')[2]
return { lost, first and math.max(0, math.min(tonumber(first) - now(), 1e9)) or false, dead }
]=]

scripts.due = [=[
return call('ZRANGE', DELAYED, '-inf', whole(now()), 'BYSCORE', 'LIMIT', 0, 200)
]=]

-- Queues those whose delay has ended. A job of a newer version keeps its state.
scripts.promote = [=[
work_even_if_full()
for place = FIRST_JOB, #KEYS do
  local key = KEYS[place]
  local due = call('ZSCORE', DELAYED, id_of(key))
  if due and tonumber(due) <= now() then
    call('ZREM', DELAYED, id_of(key))
    local version, state, entry = read(key, 'version', 'state', 'entry')
    if counter(version) > VERSION then
      local added = call('XADD', READY, '*', 'job', id_of(key))
      if entry then call('HSET', key, 'entry', added) end
    elseif state == 'scheduled' then
      enqueue(key)
    end
  end
end
return 1
]=]

-- (worker, whether it is leaving by itself, an entry for each job..., entries with no job...) Takes
-- those back from it, and forgets it once it has none. Gives 0 if it is alive after all.
scripts.recover = [=[
local worker, is_leaving = ARGV[1], ARGV[2] == '1'
if not is_leaving and (tonumber(call('ZSCORE', WORKERS, worker)) or 0) >= now() then return 0 end
work_even_if_full()
for at = 3, #ARGV do
  local key, entry = KEYS[FIRST_JOB + at - 3], ARGV[at]
  if #call('XPENDING', READY, GROUP, entry, entry, 1, worker) > 0 then
    acknowledged[#acknowledged + 1] = entry
    local version, state, current, losses
    if key then version, state, current, losses = read(key, 'version', 'state', 'entry', 'losses') end
    losses = counter(losses) + (state == 'running' and not is_leaving and 1 or 0)
    if counter(version) > VERSION then
      call('ZADD', DELAYED, whole(now()), id_of(key))
    elseif state and not is_over(state) and (not current or current == entry) then
      call('HSET', key, 'losses', losses)
      if losses < 3 then enqueue(key) else fail(key, 'crashed', 'the job has lost its worker three times') end
    end
  end
end
finish()
if #call('XPENDING', READY, GROUP, '-', '+', 1, worker) == 0 then
  call('XGROUP', 'DELCONSUMER', READY, GROUP, worker)
  call('ZREM', WORKERS, worker)
end
return 1
]=]

for name, body in pairs(scripts) do
  scripts[name] = COMMON .. body
end

return scripts
