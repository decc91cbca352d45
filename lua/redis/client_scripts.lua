-- The scripts that a queue's clients run. See scripts.lua.
local scripts = {}

-- Gives the job's state, its outcome and its call's digest, or false. The client is told when it ends. On a Cluster, only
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

local function watch(key, client, expected)
  local state, outcome, clients, digest = read(key, 'state', 'outcome', 'clients', 'call')
  if not state and call('EXISTS', key) == 0 or expected ~= '' and expected ~= digest then return false end
  if not is_over(state) and not (clients or ''):find(client, 1, true) then
    clients = clients and #clients > 512 and listening(clients) or clients
    redis.pcall('HSET', key, 'clients', (clients and clients .. ' ' or '') .. client)
  end
  return { state or 'queued', outcome or false, digest or false }
end
]=]

-- (client, function, options, keep, delay, the inputs' ids if the script has chosen the jobs' own, whether
-- failed jobs restart, the first index, how many words follow, further fields and their values...,
-- arguments...) Gives for each job what `watch` does if it was there already, and otherwise its call's
-- digest or false. The state "other" says that its id stands for another call, with the stored
-- function, and the stored arguments if only the client can compare them. "needed" asks for a repeat.
scripts.submit = WATCH
  .. [=[
local client, name, milliseconds, found = ARGV[1], ARGV[2], tonumber(ARGV[5]), {}
local input_ids, restarts, first_index, field_count = ARGV[6] ~= '' and ARGV[6], ARGV[7] == '1', tonumber(ARGV[8]), tonumber(ARGV[9])
local more, fields = { unpack(ARGV, 10, 9 + field_count) }, {}
for at = 1, field_count, 2 do fields[more[at]] = more[at + 1] end
local is_scheduled, is_ranked = milliseconds > 0 or fields.waits, fields.key or fields.priority

local function create(key, arguments, digest, index)
  local entry, last = not (is_scheduled or is_ranked) and call('XADD', READY, '*', 'job', id_of(key)) or '', field_count
  local place = is_ranked and not fields.period and next_place()
  if place then more[last + 1], more[last + 2], last = 'place', place, last + 2 end
  if digest then more[last + 1], more[last + 2], last = 'call', digest, last + 2 end
  if index then more[last + 1], more[last + 2], last = 'index', index < 2e9 and string.format('%d', index) or whole(index), last + 2 end
  call('HSET', key, 'version', '3', 'state', is_scheduled and 'scheduled' or 'queued', 'entry', entry,
    'function', name, 'arguments', arguments, 'options', ARGV[3], 'keep', ARGV[4], 'clients', client, unpack(more, 1, last))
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

-- A run that has its place keeps its key and its priority until it has ended.
local function replace_repeating(key, arguments)
  local state, period, place = read(key, 'state', 'period', 'place')
  call('HSET', key, 'version', 3, 'function', name, 'arguments', arguments, 'options', ARGV[3], 'keep', ARGV[4], 'period', fields.period)
  local is_between_runs = state == 'scheduled' and not place
  for _, field in ipairs({ 'keep_going', 'fixed_delay', 'key', 'priority' }) do
    local is_for_later = not is_between_runs and (field == 'key' or field == 'priority')
    if is_for_later then
      call('HSET', key, 'next_' .. field, fields[field] or '')
    elseif fields[field] then
      call('HSET', key, field, fields[field])
    else
      call('HDEL', key, field)
    end
  end
  if period ~= fields.period then
    call('HSET', key, 'since', whole(now()))
    if state == 'scheduled' then delay(key, milliseconds) end
  end
end

-- A job of an earlier version, or one that got no id from its script, has no digest. If it is over it
-- may have no arguments either, and then only the rest can be compared.
local function find_other_call(key, arguments, digest)
  local its_name, its_arguments, its_digest, period, inputs = read(key, 'function', 'arguments', 'call', 'period', 'inputs')
  if period and fields.period or its_digest and its_digest == digest then return nil end
  local is_alike = not its_digest and its_name == name and not period == not fields.period and (inputs or nil) == fields.inputs
  if is_alike and ((its_arguments or '') == '' or its_arguments == arguments) then return nil end
  return { 'other', its_name or '', is_alike and its_arguments }
end

local is_any_stored = call('EXISTS', unpack(KEYS, FIRST_JOB)) > 0
for place = FIRST_JOB, #KEYS do
  local key, arguments = KEYS[place], ARGV[place - FIRST_JOB + 10 + field_count]
  local digest = input_ids and not fields.period and redis.sha1hex(#name .. ':' .. name .. input_ids .. arguments)
  local exists, answer = (is_any_stored or input_ids) and call('EXISTS', key) == 1, nil
  if exists then
    local state = read(key, 'state')
    answer = input_ids and find_other_call(key, arguments, digest)
    local starts_anew = input_ids and (state == 'cancelled' or state == 'failed' and restarts)
    if starts_anew and not answer then answer = is_still_needed(key) and { 'needed' } end
    if starts_anew and not answer then
      call('ZREM', FAILED, id_of(key))
      exists = call('DEL', key) == 0
    elseif not answer then
      if fields.period then replace_repeating(key, arguments) end
      if state then redis.pcall('HSET', key, 'state', state) end -- so that WAIT has something to wait for
      answer = watch(key, client, '')
    end
  end
  if not exists then create(key, arguments, digest, first_index and first_index + place - FIRST_JOB) end
  found[#found + 1] = answer or digest or false
end
return finish(found)
]=]

-- (client, for each job the digest of its call, or '' for any...) An id that has been forgotten may stand
-- for another call by now, whose outcome the client must not hear of.
scripts.watch = WATCH
  .. [=[
work_even_if_full()
local found = {}
for place = FIRST_JOB, #KEYS do found[#found + 1] = watch(KEYS[place], ARGV[1], ARGV[place - FIRST_JOB + 2] or '') end
return found
]=]

-- Fails unless this server is the queue's primary.
scripts.check = [=[
work_even_if_full()
return 1
]=]

-- (token) Gives 1 if this call, or one with its token, cancelled the job.
scripts.cancel = [=[
local key = KEYS[FIRST_JOB]
work_even_if_full()
local state, outcome = read(key, 'state', 'outcome')
if not state or is_over(state) then return state == 'cancelled' and outcome == ARGV[1] and 1 or 0 end
cancel(key, ARGV[1])
return finish(1)
]=]

-- (token) Gives how many this call, or one with its token, has queued again; or false if inputs must be
-- passed on first. A job of `when` waits again for those that it lacks.
scripts.retry = [=[
local function wait_again(key, inputs)
  local edges = {}
  for position = 1, inputs do
    local source, outcome = read(key, 'source:' .. position, 'input:' .. position)
    if not outcome and not source then return false end
    if not outcome then edges[position] = source:match(':(.*)') end
  end
  for position, input in pairs(edges) do
    call('ZADD', EDGES, 0, prefix_for(input) .. position .. ':' .. id_of(key))
    call('ZADD', ENDED, whole(now()), input)
  end
  call('HSET', key, 'state', 'scheduled', 'since', whole(now()))
  call('ZADD', DELAYED, 'inf', id_of(key))
  wakes = true
  return true
end

for place = FIRST_JOB, #KEYS do
  local state, token = read(KEYS[place], 'state', 'retried')
  if state == 'failed' and token ~= ARGV[1] and is_still_needed(KEYS[place]) then return false end
end
local count = 0
for place = FIRST_JOB, #KEYS do
  local key = KEYS[place]
  local state, token, waits, inputs = read(key, 'state', 'retried', 'waits', 'inputs')
  if token ~= ARGV[1] and state == 'failed' then
    call('HSET', key, 'retried', ARGV[1])
    call('HDEL', key, 'outcome', 'retries_used', 'losses', 'clients', 'declined')
    call('ZREM', FAILED, id_of(key))
    if not (counter(waits) > 0 and wait_again(key, math.min(counter(inputs), 100000))) then enqueue(key) end
  end
  if token == ARGV[1] or state == 'failed' then count = count + 1 end
end
return finish(count)
]=]

-- (status, or nothing for any that is over) Deletes those that have it. Gives how many, and the ids of
-- those that are over but must first be passed on.
scripts.delete = [=[
work_even_if_full()
local count, needed = 0, {}
for place = FIRST_JOB, #KEYS do
  local key = KEYS[place]
  local state = read(key, 'state')
  local is_meant = state == ARGV[1] or not ARGV[1] and is_over(state)
  if is_meant and not is_over(state) then cancel(key, '') end
  if is_meant and is_still_needed(key) then
    needed[#needed + 1] = id_of(key)
  elseif is_meant or not state then
    call('ZREM', FAILED, id_of(key))
    count = count + (is_meant and call('UNLINK', key) or 0)
  end
end
return finish({ count, needed })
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
work_even_if_full()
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
return { call('ZRANGE', CONSUMERS, whole(now()), '+inf', 'BYSCORE'), waiting - active + call('ZCARD', RANKED) + call('ZCARD', HELD),
  call('ZCARD', DELAYED), active + call('XLEN', TAKEN), tonumber(counts[1]) or 0, tonumber(counts[2]) or 0,
  tonumber(counts[3]) or 0, whole(now() - oldest), call('ZCARD', ENDED) }
]=]

-- Gives for each job its fields, and for how many milliseconds it has been in its state.
scripts.describe = [=[
work_even_if_full()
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
