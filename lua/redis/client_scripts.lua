-- The scripts that a queue's clients run. See scripts.lua.
local scripts = {}

-- Gives the job's state and outcome, or false. The client is told when it ends. On a Cluster, only
-- this node's listeners can be counted, so the others ask again after a while.
local WATCH = [=[
local function listening(clients)
  local kept = {}
  for client in clients:gmatch('%S+') do
    local counts = redis.pcall('PUBSUB', 'NUMSUB', PREFIX .. client)
    if counts.err or counts[2] > 0 then kept[#kept + 1] = client end
  end
  return table.concat(kept, ' ')
end

local function watch(key, client)
  local state, outcome, clients = read(key, 'state', 'outcome', 'clients')
  if not state and call('EXISTS', key) == 0 then return false end
  if not is_over(state) and not (clients or ''):find(client, 1, true) then
    work_even_if_full()
    clients = clients and #clients > 512 and listening(clients) or clients
    redis.pcall('HSET', key, 'clients', (clients and clients .. ' ' or '') .. client)
  end
  return { state or 'queued', outcome or false }
end
]=]

-- (client, function, options, keep, delay, a list of further fields and their values, arguments...)
-- Gives, for each job, what `watch` does if it was there already.
scripts.submit = WATCH
  .. [=[
local client, milliseconds, more, found = ARGV[1], tonumber(ARGV[5]), cmsgpack.unpack(ARGV[6]), {}
local fields, restarts = { version = '1' }, table.remove(more, 1)
local field_count = #more
for at = 1, field_count, 2 do fields[more[at]] = more[at + 1] end

local function create(key, arguments)
  local is_scheduled, is_ranked, entry = milliseconds > 0 or fields.waits, fields.key or fields.priority, ''
  if not (is_scheduled or is_ranked) then entry = call('XADD', READY, '*', 'job', id_of(key)) end
  local place = is_ranked and not fields.period and next_place()
  if place then more[field_count + 1], more[field_count + 2] = 'place', place end
  call('HSET', key, 'version', '1', 'state', is_scheduled and 'scheduled' or 'queued', 'entry', entry,
    'function', ARGV[2], 'arguments', arguments, 'options', ARGV[3], 'keep', ARGV[4], 'clients', client, unpack(more))
  if place then join_line(key, fields.key, fields.priority, place) end
  if is_scheduled then call('HSET', key, 'since', whole(now())) end
  if fields.waits then
    call('ZADD', DELAYED, 'inf', id_of(key))
  elseif is_scheduled then
    delay(key, milliseconds)
  elseif is_ranked then
    enqueue_ranked(key, fields.key, fields.priority, place)
  end
end

local function replace_repeating(key, arguments)
  local state, period = read(key, 'state', 'period')
  call('HSET', key, 'version', 2, 'function', ARGV[2], 'arguments', arguments, 'options', ARGV[3], 'period', fields.period)
  if period ~= fields.period then
    call('HSET', key, 'since', whole(now()))
    if state == 'scheduled' then delay(key, milliseconds) end
  end
end

for place = FIRST_JOB, #KEYS do
  local key, arguments = KEYS[place], ARGV[place - FIRST_JOB + 7]
  local exists = call('EXISTS', key) == 1
  local state = exists and restarts and read(key, 'state')
  if is_over(state) and (state ~= 'done' or fields.period) then
    call('ZREM', FAILED, id_of(key))
    exists = call('DEL', key) == 0
  elseif exists and fields.period then
    replace_repeating(key, arguments)
  end
  found[#found + 1] = exists and watch(key, client)
  if not exists then create(key, arguments) end
end
return finish(found)
]=]

-- (client)
scripts.watch = WATCH
  .. [=[
local found = {}
for place = FIRST_JOB, #KEYS do found[#found + 1] = watch(KEYS[place], ARGV[1]) end
return found
]=]

-- (the position of the first input) The first job waits for the others.
scripts.link = [=[
local waiting = KEYS[FIRST_JOB]
if read(waiting, 'state') ~= 'scheduled' then return 0 end
for place = FIRST_JOB + 1, #KEYS do
  local key = KEYS[place]
  local state = read(key, 'state')
  call('ZADD', EDGES, 0, prefix_for(id_of(key)) .. whole(ARGV[1] + place - FIRST_JOB - 1) .. ':' .. id_of(waiting))
  if state then
    call('HSET', key, 'awaited', 1)
    call('PERSIST', key)
  end
  if not state or is_over(state) then
    call('ZADD', ENDED, whole(now()), id_of(key))
    wakes = true
  end
end
return finish(1)
]=]

-- (token) Gives 1 if this call, or one with its token, cancelled the job.
scripts.cancel = [=[
local key = KEYS[FIRST_JOB]
local state, outcome = read(key, 'state', 'outcome')
if not state or is_over(state) then return state == 'cancelled' and outcome == ARGV[1] and 1 or 0 end
cancel(key, ARGV[1])
return finish(1)
]=]

-- (token) Gives how many this call, or one with its token, has queued again.
scripts.retry = [=[
local count = 0
for place = FIRST_JOB, #KEYS do
  local key = KEYS[place]
  local state, token = read(key, 'state', 'retried')
  if token ~= ARGV[1] and state == 'failed' then
    call('HSET', key, 'retried', ARGV[1])
    call('HDEL', key, 'outcome', 'retries_used', 'losses', 'clients', 'declined')
    call('ZREM', FAILED, id_of(key))
    enqueue(key)
  end
  if token == ARGV[1] or state == 'failed' then count = count + 1 end
end
return finish(count)
]=]

-- (status, or nothing for any that is over) Deletes those that have it, and gives how many.
scripts.delete = [=[
work_even_if_full()
local count = 0
for place = FIRST_JOB, #KEYS do
  local key = KEYS[place]
  local state = read(key, 'state')
  local is_meant = state == ARGV[1] or not ARGV[1] and is_over(state)
  if is_meant and not is_over(state) then cancel(key, '') end
  if is_meant or not state then call('ZREM', FAILED, id_of(key)) end
  if is_meant then
    call('UNLINK', key)
    count = count + 1
  end
end
return finish(count)
]=]

-- (name, value, ...) An empty value removes the setting.
scripts.configure = [=[
work_even_if_full()
for at = 1, #ARGV, 2 do
  if ARGV[at + 1] == '' then call('HDEL', SETTINGS, ARGV[at]) else call('HSET', SETTINGS, ARGV[at], ARGV[at + 1]) end
  if ARGV[at] == 'rate' then call('HDEL', SETTINGS, 'next_start') end
end
wakes = true
return finish(1)
]=]

scripts.stats = [=[
local counts = call('HMGET', COUNTS, 'done', 'failed', 'cancelled', 'wake')
local pending = redis.pcall('XPENDING', READY, GROUP)
local active, waiting, oldest = pending.err and 0 or pending[1], call('XLEN', READY), now()
if counts[4] and #call('XRANGE', READY, counts[4], counts[4]) > 0 then
  waiting = waiting - 1
  if active > 0 then active = active - #call('XPENDING', READY, GROUP, counts[4], counts[4], 1) end
end
for _, item in ipairs(call('XRANGE', READY, pending[3] and '(' .. pending[3] or '-', '+', 'COUNT', 2)) do
  if item[2][1] == 'job' then oldest = math.min(oldest, tonumber(item[1]:match('%d+'))) end
end
local least = '-inf'
for _ = 1, 100 do -- priorities
  local first = call('ZRANGE', RANKED, least, '+inf', 'BYSCORE', 'LIMIT', 0, 1, 'WITHSCORES')
  if not first[1] then break end
  oldest, least = math.min(oldest, math.floor(first[1]:match('%d+') / 1000)), '(' .. first[2]
end
oldest = math.min(oldest, tonumber(call('ZRANGE', HELD, 0, 0, 'WITHSCORES')[2]) or oldest)
return { call('ZRANGE', WORKERS, whole(now()), '+inf', 'BYSCORE'), waiting - active + call('ZCARD', RANKED) + call('ZCARD', HELD),
  call('ZCARD', DELAYED), active + call('XLEN', TAKEN), tonumber(counts[1]) or 0, tonumber(counts[2]) or 0,
  tonumber(counts[3]) or 0, whole(now() - oldest), call('ZCARD', ENDED) }
]=]

-- Gives for each job its fields, and for how many milliseconds it has been in its state.
scripts.describe = [=[
local found = {}
for place = FIRST_JOB, #KEYS do
  local key = KEYS[place]
  local job = { read(key, 'state', 'function', 'arguments', 'options', 'retries_used', 'worker', 'outcome', 'entry', 'place', 'since') }
  local stream, entry = stream_of(job[8] or '')
  local since = job[1] == 'failed' and call('ZSCORE', FAILED, id_of(key)) or job[1] == 'scheduled' and job[10]
    or entry:match('^%d+') or job[9] and job[9] / 1000 or now()
  local pending = job[1] == 'running' and entry:find('^%d+%-%d+$') and redis.pcall('XPENDING', stream, GROUP, entry, entry, 1)
  job[8] = whole(pending and pending[1] and pending[1][3] or now() - (tonumber(since) or now()))
  found[#found + 1] = job[1] and job or false
end
return found
]=]

return scripts
