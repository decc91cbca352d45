-- Moves the jobs of one queue between its server and a pool. serve.lua gives it its steps.
---@type tidepool.Core, tidepool.redis.Native, fun(name: string): any
local core, native, import = ...
local Lease, Server, jobs = import "lease", import "server", import "job"

local LOOK_EVERY = 0.1 -- at the pool
local BLOCK, SILENCE = 10, 15 -- how long a read waits for a wake-up, and when it is given up
local CANCEL_WITHIN = 1 -- how soon it hears that a running job was cancelled
local AHEAD, MOST_AHEAD, MOST_WAIT = 0.01, 200, 0.1 -- see Consumer:room
local MOST_AT_ONCE, BYTES_AT_ONCE = 200, 1 << 20

---@alias tidepool.redis.ServeSettings { allow: string[], lease: number?, signals: tidepool.Channel?, grace: number?, logs: boolean? }

---@class tidepool.redis.Consumer
---@field busy_elsewhere integer jobs of other queues on its pool
---@field has_turn boolean
---@field takes_jobs? boolean
---@field pulls_at number even if it has no room, since delays end
---@field was_woken? boolean
---@field woken_by? string[] the id of the job whose entry woke it
---@field has_inputs_to_pass_on? boolean
---@field was_dry? boolean at its last pull, so it waits to be woken
---@field shares_process boolean a job that crashes takes the others with it
---@field suspect? tidepool.redis.Job it has lost a consumer, and so runs alone
---@field client tidepool.redis.Client
---@field pool tidepool.Pool
---@field lease tidepool.redis.Lease
---@field reader tidepool.redis.Server for the read that blocks until the stream has a new entry
---@field start function
---@field inbox tidepool.Collector
---@field running table<integer, tidepool.redis.Job> by their tags in the inbox
---@field held table<string, tidepool.redis.Job> by entry: running, or yet to be reported
---@field reports tidepool.redis.Job[]
---@field ended integer jobs since the last look
---@field started integer
---@field busy integer
---@field slots integer
---@field ahead integer
---@field looked_at number
---@field read_at? number when the open read was sent
---@field in_step_on? tidepool.redis.Socket on which it has read every entry that was delivered to it
---@field logs? boolean each job that fails for good
---@field said table<string, boolean>
local Consumer = {}
Consumer.__index = Consumer

---@param message string
function Consumer:say(message)
  core.warn(self.pool, ("queue '%s': %s"):format(core.label(self.client.name), message))
end

---@param client tidepool.redis.Client
---@param pool tidepool.Pool
---@param settings tidepool.redis.ServeSettings
---@return tidepool.redis.Consumer
function Consumer.new(client, pool, settings)
  client:check_open()
  return setmetatable({
    client = client,
    pool = pool,
    lease = Lease.new(client, settings.lease or 30),
    reader = Server.new(client.server.address),
    start = jobs.starter(pool, settings.allow),
    inbox = core.inbox(),
    running = {},
    held = {},
    reports = {},
    said = {},
    logs = settings.logs,
    shares_process = pool:options().isolation ~= "process",
    has_turn = true,
    ended = 0,
    started = 0,
    busy = 0,
    busy_elsewhere = 0,
    slots = 0,
    ahead = 0,
    pulls_at = 0,
    looked_at = -math.huge,
  }, Consumer)
end

---For a job that has a task, or else its report.
---@param job tidepool.redis.Job
function Consumer:follow(job)
  if job.action then return table.insert(self.reports, job) end
  self.started, self.busy = self.started + 1, self.busy + 1
  self.running[self.started] = job
  self.inbox:add(job.future --[[@as tidepool.Future]], self.started)
end

---@param job tidepool.redis.Job
function Consumer:begin(job)
  if self.suspect then
    job.action, job.detail = "release", 0
  elseif job.losses > 0 and self.shares_process then
    self.suspect = job
    return
  else
    self.start(job)
  end
  self:follow(job)
end

---@param listed string[] ids
---@param entries string[] one for each id, and then those that have no job
---@param claimed? table what the script `claim` would give
function Consumer:claim(listed, entries, claimed)
  local ids, arguments = {}, { self.lease.consumer, native.most_bytes }
  for place, entry in ipairs(entries) do
    if not self.held[entry] then
      ids[#ids + 1], arguments[#arguments + 1] = listed[place], entry
    end
  end
  if #arguments == 2 then return end
  local begun = {}
  for place, fields in ipairs(claimed or self.client:run("claim", ids, arguments)) do
    if type(fields) == "string" then
      local index, stored_arguments = fields:match "(.-):(.*)"
      fields =
        { begun[#begun].name, stored_arguments, begun[#begun].stored.options, 0, 0, 0, index }
    end
    if type(fields) == "table" then
      begun[#begun + 1] = jobs.new(ids[place], arguments[place + 2], fields)
      jobs.read_inputs(begun[#begun], self.client)
    elseif fields and not self.said[fields] then
      self.said[fields] = true
      local message = "job '%s' is of format version %d, and is left for a newer worker"
      self:say(message:format(core.label(ids[place]), fields))
    end
  end
  for _, job in ipairs(begun) do
    self.held[job.entry] = job
    self:begin(job)
  end
end

function Consumer:collect()
  for tag in self.inbox.take, self.inbox, 0 do
    local job = self.running[tag]
    self.running[tag], self.busy, self.ended = nil, self.busy - 1, self.ended + 1
    jobs.conclude(job)
    self:follow(job)
  end
  local suspect = self.suspect
  if suspect and suspect.action then
    self.suspect = nil
  elseif
    suspect
    and not suspect.future
    and self.busy + self.busy_elsewhere == 0
    and #self.reports == 0
  then
    self.start(suspect)
    self:follow(suspect)
  end
end

---@param job tidepool.redis.Job
function Consumer:log_failure(job)
  local label, failure = core.label, assert(job.failure)
  local message = "job '%s' (%s) failed: %s: %s"
  self:say(message:format(label(job.id), label(job.name), failure.kind, label(failure.message)))
end

function Consumer:report()
  while #self.reports > 0 do
    local ids, arguments, bytes, reports = {}, { self.lease.consumer }, 0, self.reports
    while #ids < math.min(#reports, MOST_AT_ONCE) and bytes < BYTES_AT_ONCE do
      local job, last = reports[#ids + 1], #arguments
      ids[#ids + 1], bytes = job.id, bytes + #tostring(job.detail)
      arguments[last + 1], arguments[last + 2], arguments[last + 3] =
        job.entry, job.action, tostring(job.detail)
    end
    local given_up, has_more = table.unpack(self.client:run("report", ids, arguments))
    if has_more == 1 then self.pulls_at = 0 end
    for _, place in ipairs(given_up) do
      reports[place].action = "failed"
    end
    for place = 1, #ids do
      local job = reports[place]
      self.held[job.entry] = nil
      if job.action == "failed" and self.logs then self:log_failure(job) end
    end
    self.reports = table.move(reports, #ids + 1, #reports, 1, {})
  end
end

---Cancels the tasks that have waited for a worker since before `time`, which hands their jobs back.
---@param time number
function Consumer:hand_back_waiting(time)
  for _, job in pairs(self.running) do
    local future = job.future --[[@as tidepool.Future]]
    if job.started_at <= time and future:status() == "queued" then future:cancel() end
  end
end

---It takes one job for each worker, and as many more as it has lately been ending in AHEAD seconds, which
---spares quick jobs a round trip each. One that then waits for MOST_WAIT is handed back.
---@return integer
function Consumer:room()
  local now = core.now()
  if now - self.looked_at >= LOOK_EVERY then
    self.slots = math.floor(math.min(assert(self.pool:options().max_workers), 10000))
    self.ahead =
      math.min(math.floor(self.ended * AHEAD / (now - self.looked_at) / 2) * 2, MOST_AHEAD)
    self.ended, self.looked_at = 0, now
    if self.busy > self.slots then self:hand_back_waiting(now - MOST_WAIT) end
  end
  local room = self.slots + self.ahead - self.busy - self.busy_elsewhere
  if self.suspect or not self.has_turn then return 0 end
  return room > self.ahead // 2 and math.min(room, MOST_AT_ONCE) or 0
end

function Consumer:beat()
  local held = {}
  for _, job in pairs(self.running) do
    held[#held + 1] = job
  end
  for _, job in ipairs(self.lease:beat(held)) do
    assert(job.future):cancel()
  end
  for _, id in ipairs(self.logs and self.lease.given_up or {}) do
    self:say(
      ("job '%s' failed: crashed: it has lost its worker three times"):format(core.label(id))
    )
  end
  self.lease.given_up = {}
end

---A reply to a read may have been lost, with the entries in it. And a failover may lose the outcome
---of a job, and keep its delivery. Either needs a new connection, which may have opened with no error.
---@return boolean
function Consumer:is_in_step()
  return self.in_step_on ~= nil and self.in_step_on == self.client.server.socket
end

function Consumer:catch_up()
  local server = self.client.server
  local socket = server:check(server:open())
  for items in self.lease:delivered_to(self.lease.consumer) do
    self:claim(Lease.split(items))
  end
  self.in_step_on = socket
end

---A server may close a connection that is idle, which is no outage. The other connection will tell.
function Consumer:look_for_wake_up()
  local kind, reply = assert(self.reader.socket):receive(0)
  if kind == "nothing" and core.now() - self.read_at < SILENCE then return end
  self.read_at, self.was_woken, self.pulls_at = nil, true, 0
  self.woken_by = kind == "reply" and reply and Lease.split(reply[1][2]) or nil
  if kind ~= "reply" then
    self.reader:close()
    self.pulls_at, self.in_step_on, self.lease.next_sweep =
      core.now() + (kind and LOOK_EVERY or 0), nil, 0
  end
end

---The consumers that sleep are one group, so that each entry wakes one of them.
function Consumer:sleep()
  local reader = self.reader
  local words = {
    "XREADGROUP",
    "GROUP",
    "idle",
    "any",
    "COUNT",
    1,
    "NOACK",
    "BLOCK",
    BLOCK * 1000,
    "STREAMS",
    self.client.keys.ready,
    ">",
  }
  if not reader.socket then reader.node = self.client.server.node end
  reader:check(reader:check(reader:open()):send(words))
  self.read_at = core.now()
end

---@param room integer
function Consumer:pull(room)
  local arguments = { self.lease.consumer, native.most_bytes, room, self.was_woken and 1 or 0 }
  local entries, ids, is_dry, wait, has_inputs, claimed =
    table.unpack(self.client:run("pull", self.woken_by or {}, arguments))
  self.woken_by = nil
  if not entries then
    self.pulls_at = 0
    return self.client:run("promote", ids)
  end
  self.was_woken, self.was_dry, self.has_inputs_to_pass_on = false, is_dry == 1, has_inputs == 1
  -- A consumer that sleeps pulls anyway when its read ends.
  self.pulls_at = core.now() + math.min(wait / 1000, self.was_dry and SILENCE or BLOCK)
  self:claim(ids, entries, claimed)
end

function Consumer:read()
  if self.has_inputs_to_pass_on then
    self.has_inputs_to_pass_on, self.pulls_at = self.client:pass_on_inputs(), 0
  end
  local room = self:room()
  if core.now() >= self.pulls_at or room > 0 and not self.was_dry then self:pull(room) end
  if self.was_dry and not self.read_at and not self.was_woken then self:sleep() end
end

---Whether the queue had no job for it just now.
---@return boolean
function Consumer:is_dry() return self.said.away or self.was_dry == true end

function Consumer:stop_reading()
  self.reader:close()
  self.read_at = nil
end

---@return number
function Consumer:next_beat()
  return math.min(
    self.lease.next_sweep,
    self.busy > 0 and self.lease.beat_at + CANCEL_WITHIN or math.huge
  )
end

---When it has something to do even if nothing happens.
---@return number
function Consumer:next_step()
  if
    #self.reports > 0 or self.takes_jobs and (self.has_inputs_to_pass_on or not self:is_in_step())
  then
    return 0
  end
  if self.takes_jobs and not self.was_dry and self:room() > 0 then return 0 end
  return math.min(self:next_beat(), self.takes_jobs and self.pulls_at or math.huge)
end

---Raises `unavailable` if the server fails it.
---@param takes_jobs boolean
function Consumer:exchange(takes_jobs)
  if self.client.server:leave_if_moved() then self:lose_touch() end
  if self.read_at then self:look_for_wake_up() end
  if core.now() >= self:next_beat() then self:beat() end
  self:report()
  if takes_jobs and not self:is_in_step() then self:catch_up() end
  if takes_jobs then self:read() end
end

function Consumer:lose_touch()
  self:stop_reading()
  self.reader.node, self.in_step_on, self.pulls_at = nil, nil, 0
  self.lease.next_sweep, self.lease.beat_at = 0, -math.huge
end

---@param takes_jobs boolean
---@return boolean is_reachable
function Consumer:step(takes_jobs)
  self.takes_jobs = takes_jobs
  self:collect()
  ---@type boolean, any
  local ok, err = pcall(self.exchange, self, takes_jobs)
  if not ok and err.kind ~= "unavailable" then error(err, 0) end
  if not ok then self:lose_touch() end
  if ok and self.logs and not self.said.ready then
    self.said.ready, self.said.away = true, false
    self:say(("ready for jobs from %s"):format(self.client.server.address.shown))
  elseif ok == (self.said.away or false) then
    self.said.away = not ok
    self:say(ok and "the server is back" or err.message .. "; trying again")
  end
  return ok
end

function Consumer:stop_taking_jobs()
  self:stop_reading()
  self:hand_back_waiting(math.huge)
end

---Whatever ends the loop, its jobs go back at once if the server is there, and else after the lease.
function Consumer:close()
  self:stop_reading()
  for _, job in pairs(self.running) do
    assert(job.future):cancel()
  end
  pcall(function()
    self:collect()
    self:report()
    self.lease:take_back_from(self.lease.consumer)
  end)
  self.inbox:close()
end

return Consumer
