-- The scripts that give a job of `when` the outcomes of its inputs. See scripts.lua.
local scripts = {}

-- A job that has failed with one input still takes the others' results, for its retry. It is listed
-- after that input, so that retrying the failed jobs in their order resumes a chain.
local PASS_ON = [=[
local function pass_on(waiting, position, state, outcome, input_id)
  local its_state, waits = read(waiting, 'state', 'waits')
  local is_waiting = its_state == 'scheduled'
  if counter(waits) == 0 or not (is_waiting or its_state == 'failed') or call('HEXISTS', waiting, 'input:' .. position) == 1 then return end
  if state == 'done' then
    call('HSET', waiting, 'input:' .. position, outcome)
    if call('HINCRBY', waiting, 'waits', -1) > 0 then return end
  end
  if not is_waiting then return end
  call('ZREM', DELAYED, id_of(waiting))
  if state == 'done' then
    enqueue(waiting)
  elseif state == 'cancelled' then
    conclude(waiting, state, '')
  else
    local kind = state and 'input' or 'unavailable'
    conclude(waiting, 'failed', cmsgpack.pack({ kind, state and outcome or 'an input is no longer stored', '', false, tonumber(position) }))
    call('ZADD', FAILED, 'GT', whole((tonumber(call('ZSCORE', FAILED, input_id)) or 0) + 1), id_of(waiting))
  end
end
]=]

-- (the position of the first input, and for each: its state and outcome if the client knows those) The
-- first job waits for the others. It always writes, so that WAIT has something to wait for. Gives the id of
-- an input that stands for another call than the one which the job has had, or else a number.
scripts.link = PASS_ON
  .. [=[
local waiting = KEYS[FIRST_JOB]
local version, its_state = read(waiting, 'version', 'state')
for place = FIRST_JOB + 1, #KEYS do
  local had = (read(waiting, 'source:' .. whole(ARGV[1] + place - FIRST_JOB - 1)) or ''):match('^%x+')
  if had and (read(KEYS[place], 'call') or had) ~= had then return id_of(KEYS[place]) end
end
if version ~= '3' or not (its_state == 'scheduled' or its_state == 'failed') then return 0 end
for place = FIRST_JOB + 1, #KEYS do
  local key, at = KEYS[place], place - FIRST_JOB
  local position, id = whole(ARGV[1] + at - 1), id_of(key)
  local state, outcome, digest = read(key, 'state', 'outcome', 'call')
  if ARGV[2 * at] ~= '' then state, outcome = ARGV[2 * at], ARGV[2 * at + 1] end
  call('HSET', waiting, 'source:' .. position, (digest or '') .. ':' .. id)
  if not state or is_over(state) then
    pass_on(waiting, position, state, outcome, id)
  else
    call('ZADD', EDGES, 0, prefix_for(id) .. position .. ':' .. id_of(waiting))
    call('HSET', key, 'awaited', 1)
  end
end
return finish(1)
]=]

-- Gives some of what is left to do for jobs that have ended: an input's id, the position that it has,
-- and the id of the job that waits. An input that nothing waits for any more comes with no job.
scripts.edges = [=[
local found = {}
for _, input in ipairs(call('ZRANGE', ENDED, 0, 99)) do
  local prefix = prefix_for(input)
  local edges = starting_with(EDGES, prefix, 200 - #found)
  if #edges == 0 then found[#found + 1] = { input, '', input } end
  for _, edge in ipairs(edges) do found[#found + 1] = { input, edge:match('^(%d+):(.*)', #prefix + 1) } end
  if #found >= 200 then break end
end
return found
]=]

-- (a position for each pair of jobs) The second of a pair waits for the first, unless the edge is left
-- from an earlier job with its id. An input whose id now stands for another call is gone.
scripts.settle = PASS_ON
  .. [=[
work_even_if_full()
for at = 1, #ARGV do
  local input, waiting, position = KEYS[FIRST_JOB + 2 * at - 2], KEYS[FIRST_JOB + 2 * at - 1], ARGV[at]
  local state, outcome, keep, digest = read(input, 'state', 'outcome', 'keep', 'call')
  local id, has_ended = id_of(input), not state or is_over(state)
  local version, source = read(waiting, 'version', 'source:' .. position)
  local wanted_digest, wanted_id = (source or ''):match('^(%x*):(.*)')
  local is_replaced = wanted_id == id and wanted_digest ~= '' and wanted_digest ~= digest
  if (has_ended or is_replaced) and call('ZREM', EDGES, prefix_for(id) .. position .. ':' .. id_of(waiting)) == 1
    and (wanted_id == id or version == '2') then
    pass_on(waiting, position, not is_replaced and state, outcome, id)
  end
  if not has_ended then call('HSET', input, 'awaited', 1) end
  if not has_ended or #starting_with(EDGES, prefix_for(id), 1) == 0 then
    call('ZREM', ENDED, id)
    if has_ended and state and call('HDEL', input, 'awaited') == 1 and state ~= 'failed' then expire(input, keep) end
  end
end
return finish(1)
]=]

return scripts
