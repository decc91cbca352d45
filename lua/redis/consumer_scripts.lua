-- The scripts that a queue's consumers run. See scripts.lua.
local scripts = {}

-- Whether every consumer that lives has found that it cannot run a job.
local DECLINED = [=[
local live
local function have_all_declined(declined)
  live = live or call('ZRANGE', CONSUMERS, whole(now()), '+inf', 'BYSCORE')
  for _, consumer in ipairs(live) do
    if not declined:find(' ' .. consumer .. ' ', 1, true) then return false end
  end
  return true
end
]=]

-- Gives a job's fields, or its version if that is newer, or false. An item that is like the one before
-- has only its index, a colon and its arguments. The entry and the consumer are the fence: only the consumer
-- that has the job's present entry can end it.
local CLAIM = DECLINED
  .. [=[
local consumer, most_bytes = ARGV[1], ARGV[2] + 4096
local last_name, last_options

local function is_current(state, current, entry)
  if not current or current == entry then return true end
  if state ~= 'queued' then return false end
  -- A ranked job has no entry until it is pulled. One that was stored twice by hand has lost its own.
  return stream_of(entry) == TAKEN or current:find('^%d+%-%d+$') and #call('XRANGE', READY, current, current) == 0
end

local function claim(key, entry)
  local answer = false
  local version, state, current, name, arguments, options, used, losses, declined, inputs, index, failure =
    read(key, 'version', 'state', 'entry', 'function', 'arguments', 'options', 'retries_used', 'losses', 'declined', 'inputs', 'index', 'failure')
  local is_known = version == '3' or version == '2' or version == '1'
  if not is_known and counter(version) > VERSION then
    call('ZADD', DELAYED, whole(now() + 5000), id_of(key))
    answer = counter(version)
  elseif is_over(state) or not is_current(state, current, entry) then
    answer = false
  elseif not is_known or not name or not (state == 'queued' or state == 'running') then
    if call('TYPE', key).ok == 'hash' then fail(key, 'transfer', 'the job lacks a valid version, state or function') end
  elseif #name + #(arguments or '') + #(options or '') > most_bytes then
    fail(key, 'transfer', 'the job is past the limit of 16 MiB')
  else
    if current ~= entry then acknowledge(current) end
    if declined and declined:find(' ' .. consumer .. ' ', 1, true) and not have_all_declined(declined) then
      call('HSET', key, 'state', 'scheduled', 'entry', '')
      delay(key, 100)
    else
      if current ~= entry then call('HSET', key, 'entry', entry) end
      call('HSET', key, 'state', 'running', 'worker', consumer)
      local is_plain = arguments and index and not (used or losses or inputs or failure)
      answer = is_plain and name == last_name and options == last_options and index .. ':' .. arguments
        or { name, arguments or '\144', options or '\144', counter(used), counter(losses), counter(inputs), index, not used and failure }
      last_name, last_options = name, options
    end
  end
  if not answer or type(answer) == 'number' then acknowledge(entry) end
  return answer
end
]=]

-- (consumer, most bytes, most jobs, whether it was woken)
-- Delivers jobs in the order of their priorities, as far as the
-- settings allow. Gives their entries, their ids, whether it is to wait for a wake-up, in how many
-- milliseconds to ask again anyway, and whether inputs have ended. While any delay has ended, it gives
-- only the ids of such jobs. If it delivers just the job that woke the consumer, it claims that too.
scripts.pull = CLAIM
  .. [=[
work_even_if_full()
local wanted, was_woken = tonumber(ARGV[3]), ARGV[4] == '1'
local wait = math.min((tonumber(call('ZRANGE', DELAYED, 0, 0, 'WITHSCORES')[2]) or math.huge) - now(), 1e9)
if wait <= 0 then return { false, call('ZRANGE', DELAYED, '-inf', whole(now()), 'BYSCORE', 'LIMIT', 0, 200) } end

-- A start that is late by up to a few periods is made up for, so that round trips do not lower the rate.
local paused, rate, next_start = unpack(call('HMGET', SETTINGS, 'paused', 'rate', 'next_start'))
local period, allowed = rate and 1e6 / rate, paused and 0 or wanted
if period then
  next_start = math.max(tonumber(next_start) or microseconds(), microseconds() - math.min(period * 3, 30000))
  allowed = math.max(math.min(allowed, math.floor((microseconds() - next_start) / period) + 1), 0)
end
local entries, ids, room, has_taken = {}, {}, allowed, false

local function take_ranked(least, most, latest)
  local members = room > 0 and call('ZRANGE', RANKED, least, most, 'BYSCORE', 'LIMIT', 0, room) or {}
  local count = 0
  while members[count + 1] and (not latest or members[count + 1]:match('%d+') / 1000 < latest + 1) do
    if not has_taken and call('EXISTS', TAKEN) == 0 then call('XGROUP', 'CREATE', TAKEN, GROUP, 0, 'MKSTREAM') end
    count, has_taken, ids[#ids + 1] = count + 1, true, members[count + 1]:match(':(.*)')
    entries[#ids] = 't' .. call('XADD', TAKEN, '*', 'job', ids[#ids])
  end
  if count > 0 then call('ZREM', RANKED, unpack(members, 1, count)) end
  room = room - count
end

local function arrival_of_next_plain_job()
  local pending = redis.pcall('XPENDING', READY, GROUP)
  for _, item in ipairs(call('XRANGE', READY, pending[3] and '(' .. pending[3] or '-', '+', 'COUNT', 8)) do
    if item[2][1] == 'job' then return tonumber(item[1]:match('%d+')) end
  end
end

local has_any_ranked = call('EXISTS', RANKED) == 1
if has_any_ranked then
  take_ranked('-inf', '(0')
  if room > 0 then take_ranked(0, 0, arrival_of_next_plain_job()) end
end
while room > 0 do
  local reply = redis.pcall('XREADGROUP', 'GROUP', GROUP, consumer, 'COUNT', room, 'STREAMS', READY, '>')
  if reply and reply.err and not reply.err:find('^NOGROUP') then return reply end
  if reply and reply.err then call('XGROUP', 'CREATE', READY, GROUP, 0, 'MKSTREAM') end
  if not reply then break end
  for _, item in ipairs(reply[1] and reply[1][2] or {}) do
    if item[2][1] == 'job' then
      entries[#entries + 1], ids[#ids + 1], room = item[1], item[2][2], room - 1
    else
      acknowledge(item[1])
      was_woken = true
    end
  end
end
if has_any_ranked then take_ranked(0, '+inf') end
if has_taken then call('XREADGROUP', 'GROUP', GROUP, consumer, 'STREAMS', TAKEN, '>') end
if period and #ids > 0 then
  next_start = next_start + #ids * period
  call('HSET', SETTINGS, 'next_start', string.format('%.3f', next_start))
end

local is_dry = #ids < wanted
if is_dry and period and room == 0 and not paused then wait = math.min(wait, math.ceil((next_start - microseconds()) / 1000)) end
if is_dry and redis.pcall('XGROUP', 'SETID', READY, 'idle', '$').err then call('XGROUP', 'CREATE', READY, 'idle', '$', 'MKSTREAM') end
-- What is left may be for a consumer that sleeps.
wakes = not is_dry and (has_any_ranked and call('EXISTS', RANKED) == 1 and (#ids > 0 or was_woken) or was_woken and arrival_of_next_plain_job())
local claimed = #ids == 1 and KEYS[FIRST_JOB] == PREFIX .. 'job:' .. ids[1] and { claim(KEYS[FIRST_JOB], entries[1]) }
return finish({ entries, ids, is_dry and 1 or 0, wakes and claimed and 0 or wait, call('EXISTS', ENDED), claimed })
]=]

-- (consumer, most bytes, an entry for each job..., entries with no job...)
scripts.claim = CLAIM
  .. [=[
work_even_if_full()
local claimed = {}
for place = FIRST_JOB, #KEYS do claimed[#claimed + 1] = claim(KEYS[place], ARGV[place - FIRST_JOB + 3]) end
for place = #KEYS - FIRST_JOB + 4, #ARGV do acknowledge(ARGV[place]) end
return finish(claimed)
]=]

-- (consumer, and for each job: its entry, what is to happen, and the outcome or the delay) Gives the
-- places of the jobs that it declined and that have now failed, and whether there is more to do.
scripts.report = DECLINED
  .. [=[
work_even_if_full()
local consumer, given_up = ARGV[1], {}

-- Periods that have passed meanwhile are skipped.
local function await_next_period(key, period, since, is_from_its_end)
  local line, priority, place = read(key, 'key', 'priority', 'place')
  if line and place then leave_line(key, line, place, priority) end
  for _, field in ipairs({ 'key', 'priority' }) do
    local later = read(key, 'next_' .. field)
    if later == '' then call('HDEL', key, field) elseif later then call('HSET', key, field, later) end
  end
  call('HDEL', key, 'retries_used', 'losses', 'declined', 'place', 'next_key', 'next_priority')
  call('HSET', key, 'state', 'scheduled', 'entry', '')
  delay(key, is_from_its_end and period or period - (now() - (tonumber(since) or 0)) % period)
end

for place = FIRST_JOB, #KEYS do
  local key, at = KEYS[place], (place - FIRST_JOB) * 3 + 2
  local entry, action, detail = ARGV[at], ARGV[at + 1], ARGV[at + 2]
  local state, current, owner, period, keep, clients, line, priority, its_place, is_awaited =
    read(key, 'state', 'entry', 'worker', 'period', unpack(CONCLUDING))
  local is_mine = state == 'running' and current == entry and owner == consumer
  -- A server that lost its latest writes has delivered the entry again, while the job still ran here.
  local was_rolled_back = state == 'queued' and (not current or current == entry)
  if is_mine or was_rolled_back or current ~= entry then acknowledge(entry) end
  if is_mine and (action == 'decline' or action == 'defer') then
    local declined = (read(key, 'declined') or ' ') .. consumer .. ' '
    call('HSET', key, 'declined', declined:sub(-4096))
    if have_all_declined(declined) and action == 'defer' then
      call('HDEL', key, 'declined')
      action = 'retry'
    elseif have_all_declined(declined) then
      action, given_up[#given_up + 1] = 'failed', place - FIRST_JOB + 1
    end
  end
  local since, goes_on, is_fixed
  if period then since, goes_on, is_fixed = read(key, 'since', 'keep_going', 'fixed_delay') end
  if was_rolled_back then
    enqueue(key)
  elseif is_mine and period and (action == 'done' or action == 'failed' and goes_on) then
    await_next_period(key, math.max(tonumber(period) or 1, 1), since, is_fixed)
  elseif is_mine and (action == 'done' or action == 'failed') then
    conclude_with(key, action, detail, keep, clients, line, priority, its_place, is_awaited)
  elseif is_mine and action == 'retry' then
    call('HSET', key, 'retries_used', counter((read(key, 'retries_used'))) + 1, 'state', 'scheduled', 'entry', '')
    if tonumber(detail) > 0 then delay(key, tonumber(detail)) else enqueue(key) end
  elseif is_mine then
    enqueue(key, action == 'release' and entry)
  end
end
return finish({ given_up, wakes and 1 or 0 })
]=]

-- (consumer, lease, whether to look for dead consumers, an entry for each job) Gives the places of the jobs
-- that are no longer its own, and consumers that seem dead.
scripts.beat = [=[
local consumer, lost, dead = ARGV[1], {}, {}
work_even_if_full()
call('ZADD', CONSUMERS, whole(now() + ARGV[2]), consumer)
for place = FIRST_JOB, #KEYS do
  local state, current, owner = read(KEYS[place], 'state', 'entry', 'worker')
  if state ~= 'running' or owner ~= consumer or current ~= ARGV[place - FIRST_JOB + 4] then
    lost[#lost + 1] = place - FIRST_JOB + 1
  end
end
if ARGV[3] == '1' then
  local leases, known = call('ZRANGE', CONSUMERS, 0, -1, 'WITHSCORES'), {}
  for place = 1, #leases, 2 do
    known[leases[place]] = true
    if tonumber(leases[place + 1]) < now() then dead[#dead + 1] = leases[place] end
  end
  for _, stream in ipairs({ READY, TAKEN }) do
    local pending = redis.pcall('XPENDING', stream, GROUP)
    for _, holder in ipairs(pending[4] or {}) do
      if not known[holder[1]] then dead[#dead + 1] = holder[1] end
    end
  end
end
return { lost, dead }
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
    elseif state == 'scheduled' or state == 'queued' and version ~= '1' then
      acknowledge(entry)
      enqueue(key)
    end
  end
end
return finish(1)
]=]

-- (consumer, the entry after which to go on in each stream) Gives what has been delivered to it.
scripts.delivered = [=[
local items = {}
for at, stream in ipairs({ READY, TAKEN }) do
  local reply = redis.pcall('XREADGROUP', 'GROUP', GROUP, ARGV[1], 'COUNT', 100, 'STREAMS', stream, ARGV[at + 1])
  for _, item in ipairs(reply and reply[1] and reply[1][2] or {}) do
    items[#items + 1] = { (stream == TAKEN and 't' or '') .. item[1], item[2] }
  end
end
return items
]=]

-- (consumer, whether it is leaving by itself, an entry for each job..., entries with no job...) Takes
-- those back from it, and forgets it once it has none. Gives the ids of those that have failed, or
-- false if it is alive after all.
scripts.recover = [=[
local consumer, is_leaving, failed = ARGV[1], ARGV[2] == '1', {}
if not is_leaving and (tonumber(call('ZSCORE', CONSUMERS, consumer)) or 0) >= now() then return false end
work_even_if_full()
for at = 3, #ARGV do
  local key, entry = KEYS[FIRST_JOB + at - 3], ARGV[at]
  local stream, id = stream_of(entry)
  if #call('XPENDING', stream, GROUP, id, id, 1, consumer) > 0 then
    acknowledge(entry)
    local version, state, current, losses
    if key then version, state, current, losses = read(key, 'version', 'state', 'entry', 'losses') end
    losses = counter(losses) + (state == 'running' and not is_leaving and 1 or 0)
    if counter(version) > VERSION then
      call('ZADD', DELAYED, whole(now()), id_of(key))
    elseif state and not is_over(state) and (not current or current == entry or current == '' and state == 'queued' and stream == TAKEN) then
      call('HSET', key, 'losses', losses)
      if losses < 3 then
        enqueue(key, entry)
      else
        fail(key, 'crashed', 'the job has lost its worker three times')
        failed[#failed + 1] = id_of(key)
      end
    end
  end
end
wakes = wakes or is_leaving and call('EXISTS', DELAYED) == 1 -- another must time the delays
finish()
local left = 0
for _, stream in ipairs({ READY, TAKEN }) do
  local pending = redis.pcall('XPENDING', stream, GROUP, '-', '+', 1, consumer)
  if not pending.err and #pending == 0 then call('XGROUP', 'DELCONSUMER', stream, GROUP, consumer) end
  left = left + #pending
end
if left == 0 then call('ZREM', CONSUMERS, consumer) end
return failed
]=]

return scripts
