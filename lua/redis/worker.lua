-- queue:serve. This loop only moves jobs between the server and the pool, and runs none itself, so no
-- job can keep it from renewing its lease.
---@type tidepool.Core, tidepool.redis.Native, fun(name: string): any
local core, native, import = ...
local Lease, Server, jobs = import "lease", import "server", import "job"

local LOOK_EVERY = 0.1 -- at the pool, and at a server that is away
local BLOCK, SILENCE = 10, 15 -- how long a read waits for jobs, and when it is given up
local CANCEL_WITHIN = 1 -- how soon it hears that a running job was cancelled
local AHEAD, MOST_AHEAD, MOST_WAIT = 0.01, 200, 0.1 -- see Worker:room
local MOST_AT_ONCE, BYTES_AT_ONCE = 200, 1 << 20

---@class tidepool.redis.Worker
---@field client tidepool.redis.Client
---@field pool tidepool.Pool
---@field lease tidepool.redis.Lease
---@field reader tidepool.redis.Server for the read that blocks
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
---@field is_in_step? boolean it has every entry that the server has delivered to it
---@field logs? boolean each job that fails for good
---@field said table<string, boolean>
local Worker = {}
Worker.__index = Worker

---@param message string
function Worker:say(message)
  core.warn(self.pool, ("queue '%s': %s"):format(core.label(self.client.name), message))
end

---@param reply table|false to XREADGROUP
function Worker:claim(reply)
  local listed, entries = Lease.split(reply)
  local ids, arguments = {}, { self.lease.worker, native.most_bytes }
  for place, entry in ipairs(entries) do
    if not self.held[entry] then
      ids[#ids + 1], arguments[#arguments + 1] = listed[place], entry
    end
  end
  if #arguments == 2 then return end
  if #entries > #listed then self.lease.next_beat = 0 end -- a delay has been set
  for place, fields in ipairs(self.client:run("claim", ids, arguments)) do
    if type(fields) == "table" then
      local job = {
        id = ids[place],
        entry = arguments[place + 2],
        name = fields[1],
        retries_used = fields[4],
        started_at = core.now(),
      }
      self.held[job.entry] = job
      self.start(job, fields[1], fields[2], fields[3])
      if job.future then
        self.started, self.busy = self.started + 1, self.busy + 1
        self.running[self.started] = job
        self.inbox:add(job.future, self.started)
      else
        table.insert(self.reports, job)
      end
    elseif fields and not self.said[fields] then
      self.said[fields] = true
      self:say(
        ("job '%s' is of format version %d, and is left for a newer worker"):format(
          core.label(ids[place]),
          fields
        )
      )
    end
  end
end

function Worker:collect()
  for tag in self.inbox.take, self.inbox, 0 do
    local job = self.running[tag]
    self.running[tag], self.busy, self.ended = nil, self.busy - 1, self.ended + 1
    jobs.conclude(job)
    table.insert(self.reports, job)
  end
end

---@param job tidepool.redis.Job
function Worker:log_failure(job)
  local label, failure = core.label, assert(job.failure)
  local message = "job '%s' (%s) failed: %s: %s"
  self:say(message:format(label(job.id), label(job.name), failure.kind, label(failure.message)))
end

function Worker:report()
  while #self.reports > 0 do
    local ids, arguments, bytes, reports = {}, { self.lease.worker }, 0, self.reports
    while #ids < math.min(#reports, MOST_AT_ONCE) and bytes < BYTES_AT_ONCE do
      local job, last = reports[#ids + 1], #arguments
      ids[#ids + 1], bytes = job.id, bytes + #tostring(job.detail)
      arguments[last + 1], arguments[last + 2], arguments[last + 3] =
        job.entry, job.action, tostring(job.detail)
    end
    self.client:run("report", ids, arguments)
    for place = 1, #ids do
      local job = reports[place]
      self.held[job.entry] = nil
      if job.failure and self.logs then self:log_failure(job) end
    end
    self.reports = table.move(reports, #ids + 1, #reports, 1, {})
  end
end

---Cancels the tasks that have waited for a worker since before `time`, which hands their jobs back.
---@param time number
function Worker:hand_back_waiting(time)
  for _, job in pairs(self.running) do
    local future = job.future --[[@as tidepool.Future]]
    if job.started_at <= time and future:status() == "queued" then future:cancel() end
  end
end

---It takes one job for each worker, and as many more as it has lately been ending in AHEAD seconds, which
---spares quick jobs a round trip each. One that then waits for MOST_WAIT is handed back.
---@return integer
function Worker:room()
  local now = core.now()
  if now - self.looked_at >= LOOK_EVERY then
    self.slots = math.floor(math.min(assert(self.pool:options().max_workers), 10000))
    self.ahead =
      math.min(math.floor(self.ended * AHEAD / (now - self.looked_at) / 2) * 2, MOST_AHEAD)
    self.ended, self.looked_at = 0, now
    if self.busy > self.slots then self:hand_back_waiting(now - MOST_WAIT) end
  end
  local room = self.slots + self.ahead - self.busy
  return room > self.ahead // 2 and math.min(room, MOST_AT_ONCE) or 0
end

function Worker:beat()
  local held = {}
  for _, job in pairs(self.running) do
    held[#held + 1] = job
  end
  for _, job in ipairs(self.lease:beat(held)) do
    assert(job.future):cancel()
  end
end

---A reply to a read may have been lost, with the entries in it.
function Worker:catch_up()
  local reply = self.lease:delivered_to(self.lease.worker)
  while #reply[1][2] > 0 do
    local items = reply[1][2]
    self:claim(reply)
    reply = self.lease:delivered_to(self.lease.worker, items[#items][1])
  end
  self.is_in_step = true
end

function Worker:read()
  local reader = self.reader
  if self.read_at then
    local kind, reply = assert(reader.socket):receive(0)
    if kind == "nothing" and core.now() - self.read_at < SILENCE then return end
    self.read_at = nil
    if kind ~= "reply" then reader:check(reader:drop(reply or "it has stopped answering")) end
    self:claim(reply)
  end
  local room = self:room()
  if room > 0 then
    local words = {
      "XREADGROUP",
      "GROUP",
      "workers",
      self.lease.worker,
      "COUNT",
      room,
      "BLOCK",
      BLOCK * 1000,
      "STREAMS",
      self.client.keys.ready,
      ">",
    }
    reader:check(reader:check(reader:open()):send(words))
    self.read_at = core.now()
  end
end

function Worker:stop_reading()
  self.reader:close()
  self.read_at = nil
end

---@return number
function Worker:next_beat()
  return math.min(
    self.lease.next_beat,
    self.busy > 0 and self.lease.beat_at + CANCEL_WITHIN or math.huge
  )
end

---Raises `unavailable` if the server fails it.
---@param takes_jobs boolean
function Worker:exchange(takes_jobs)
  if core.now() >= self:next_beat() then self:beat() end
  self:report()
  if takes_jobs and not self.is_in_step then self:catch_up() end
  if takes_jobs then self:read() end
end

---@param takes_jobs boolean
---@return boolean is_reachable
function Worker:step(takes_jobs)
  self:collect()
  ---@type boolean, any
  local ok, err = pcall(self.exchange, self, takes_jobs)
  if not ok and err.kind ~= "unavailable" then error(err, 0) end
  if not ok then
    self:stop_reading()
    self.is_in_step, self.lease.next_beat, self.lease.next_sweep, self.lease.beat_at =
      false, 0, 0, -math.huge
  end
  if ok == (self.said.away or false) then
    self.said.away = not ok
    self:say(ok and "the server is back" or err.message .. "; trying again")
  end
  return ok
end

---Whatever ends the loop, its jobs go back at once if the server is there, and else after the lease.
function Worker:__close()
  self:stop_reading()
  for _, job in pairs(self.running) do
    assert(job.future):cancel()
  end
  pcall(function()
    self:collect()
    self:report()
    self.lease:take_back_from(self.lease.worker)
  end)
  self.inbox:close()
end

---@param client tidepool.redis.Client
---@param pool tidepool.Pool
---@param settings { allow: string[], lease: number?, signals: tidepool.Channel?, grace: number?, logs: boolean? }
return function(client, pool, settings)
  client:check_open()
  if not core.is_pool(pool) or pool:options().isolation == "none" then
    core.raise_at_caller 'queue:serve takes a pool itself, whose isolation is not "none"'
  end
  local self <close> = setmetatable({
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
    ended = 0,
    started = 0,
    busy = 0,
    slots = 0,
    ahead = 0,
    looked_at = -math.huge,
  }, Worker)
  local signals, was_open, cancel_at, give_up_at = settings.signals, true, math.huge, math.huge
  while true do
    if signals and signals:receive(0) then
      pool:shutdown()
      cancel_at = was_open and core.now() + settings.grace or 0
    end
    if core.now() >= cancel_at then pool:shutdown_now() end
    if was_open and not core.is_open(pool) then
      was_open = false
      self:stop_reading()
      self:hand_back_waiting(math.huge)
      if signals and self.busy > 0 then self:say "stopping once the running jobs have ended" end
    end
    local is_reachable = self:step(was_open)
    if not was_open and self.busy == 0 then
      -- Its outcomes are worth waiting for the server, until others may have its jobs anyway.
      give_up_at = math.min(give_up_at, core.now() + self.lease.seconds, cancel_at + 1)
      if #self.reports == 0 or core.now() >= give_up_at then return end
    end
    local pause = is_reachable and math.min(LOOK_EVERY, self:next_beat() - core.now()) or LOOK_EVERY
    if not is_reachable or #self.reports == 0 then
      native.await(
        pause,
        self.inbox:descriptor(),
        self.read_at and self.reader.socket:descriptor(),
        signals and signals:pollfd()
      )
    end
  end
end
