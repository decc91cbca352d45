-- Seeded programs on a real queue, beside a model of it. The queue is paused between a program's steps,
-- but for the step `run`. MODEL_SEEDS gives the number of programs.
local helpers = require "spec.helpers"
local jobs = require "jobs"
local open_site = require "spec.queues.site"

local IDS, STEPS = { "a", "b", "c", "d", "e" }, 60
local IS_OVER = { done = true, failed = true, cancelled = true }

local Model = {}
Model.__index = Model

function Model:finish(id, state, value)
  local job = self.jobs[id]
  job.state, job.value, job.place = state, value, nil
  for waiting_id, waiting in pairs(self.jobs) do
    for position, input in ipairs(waiting.inputs) do
      if input == id and waiting.listens[position] then self:look_at_input(waiting_id, position) end
    end
  end
end

function Model:join_line(job)
  self.places = self.places + 1
  job.place = job.place or self.places
end

function Model:look_at_input(id, position)
  local job = self.jobs[id]
  local input = self.jobs[job.inputs[position]]
  local state = input and input.call == job.input_calls[position] and input.state or "failed"
  job.listens[position] = not IS_OVER[state]
  if
    job.results[position]
    or not IS_OVER[state]
    or job.state == "done"
    or job.state == "cancelled"
  then
    return
  end
  if state == "done" then
    job.results[position], job.missing = input.value, job.missing - 1
    if job.missing == 0 and job.state == "waiting" then self:join_line(job) end
  elseif job.state == "waiting" then
    self:finish(id, state)
  end
end

function Model:look_at_inputs(id)
  for position in ipairs(self.jobs[id].inputs) do
    self:look_at_input(id, position)
  end
end

-- False if it is refused.
function Model:submit(id, job)
  local stored = self.jobs[id]
  if stored and stored.call ~= job.call then return false end
  if not stored or stored.state == "cancelled" then
    self.jobs[id], stored = job, job
    job.state, job.listens, job.results, job.missing, job.input_calls =
      "waiting", {}, {}, #job.inputs, {}
    self:join_line(job)
  end
  for position, input in ipairs(job.inputs) do
    local call = self.jobs[input].call
    if (stored.input_calls[position] or call) ~= call then return false end
    stored.input_calls[position] = call
  end
  self:look_at_inputs(id)
  return true
end

function Model:is_ready(job)
  for _, other in pairs(self.jobs) do
    if
      job.key
      and other.key == job.key
      and other.place
      and job.place
      and other.place < job.place
    then
      return false
    end
  end
  return job.state == "waiting" and job.missing == 0 and not job.is_far
end

function Model:run()
  for id, job in pairs(self.jobs) do
    if self:is_ready(job) then
      local value = job.label .. "(" .. table.concat(job.results, ",") .. ")"
      self:finish(id, job.is_fragile and not self.is_mended and "failed" or "done", value)
      return self:run()
    end
  end
end

local steps = {}

local function pick(list) return list[math.random(#list)] end

function steps.submit(model, queue, id)
  local job, futures =
    { label = id .. math.random(6) // 6, inputs = {}, key = pick { false, false, "k" } or nil }, {}
  job.is_fragile = id == "a" or id == "c"
  for _, input in ipairs(IDS) do
    if input < id and #futures < 2 and model.jobs[input] and math.random(3) == 1 then
      job.inputs[#futures + 1], futures[#futures + 1] = input, queue:future(input)
    end
  end
  local delay = #futures == 0 and pick { 0, 0, 0.001, 1000 }
  job.call, job.is_far = job.label .. table.concat(job.inputs), delay == 1000
  local view = queue:with { id = id, key = job.key, priority = math.random(0, 2) // 2 }
  local own = { label = job.label, needs = job.is_fragile and model.path or nil }
  local ok, future =
    pcall(delay and view.after or view.when, view, delay or futures, jobs.trace, own)
  assert.equal(model:submit(id, job), ok, tostring(future))
  if ok then model.futures[future] = { model.jobs[id], model.jobs[id].retries } end
end

function steps.cancel(model, queue, id)
  local job, future = model.jobs[id], queue:future(id)
  assert.equal(job and not IS_OVER[job.state], future and future:cancel())
  if job and not IS_OVER[job.state] then model:finish(id, "cancelled") end
end

function steps.forget(model, queue, id)
  local is_over = model.jobs[id] and IS_OVER[model.jobs[id].state] or false
  assert.equal(is_over, queue:forget(id))
  if is_over then model.jobs[id] = nil end
end

-- The second follows before a worker can have passed anything on.
function steps.cancel_and_forget(...)
  steps.cancel(...)
  steps.forget(...)
end

function steps.retry(model, queue, id)
  local job = model.jobs[id]
  local has_failed = job ~= nil and job.state == "failed"
  assert.equal(has_failed, queue:retry(id) ~= nil)
  if not has_failed then return end
  job.state, job.retries = "waiting", (job.retries or 0) + 1
  if job.missing == 0 then model:join_line(job) end
  model:look_at_inputs(id)
end

function steps.purge(model, queue)
  local status, count = pick { "done", "failed", "cancelled" }, 0
  for id, job in pairs(model.jobs) do
    if job.state == status then
      model.jobs[id], count = nil, count + 1
    end
  end
  assert.equal(count, queue:purge(status))
end

function steps.mend(model)
  model.is_mended = not model.is_mended
  assert(model.is_mended and helpers.write(model.path, "") or os.remove(model.path))
end

function steps.rate(_, queue) queue:configure { rate = pick { 500, math.huge } } end

local function outcome_of(future)
  local status = future:status()
  return status == "done" and future:get() or IS_OVER[status] and status or "waiting"
end

local function compare(model, queue)
  local expected, found = {}, {}
  for _, id in ipairs(IDS) do
    local job, future = model.jobs[id], queue:future(id)
    expected[id], found[id] =
      job and (job.state == "done" and job.value or job.state), future and outcome_of(future)
  end
  assert.same(expected, found)
end

function steps.run(model, queue)
  model:run()
  queue:configure { paused = false }
  pcall(helpers.eventually, function() return pcall(compare, model, queue) end)
  queue:configure { paused = true }
end

local CHOICES = {}
for name in
  ("submit submit submit submit run run retry retry cancel forget cancel_and_forget purge mend rate"):gmatch "%S+"
do
  CHOICES[#CHOICES + 1] = name
end

describe("a queue #needs_own_executor", function()
  it("agrees with a model of ids, inputs, retries, keys and delays", function()
    local site <close>, queue, server = open_site()
    site:serve "--max-workers 2"
    for seed = 1, tonumber(os.getenv "MODEL_SEEDS") or 25 do
      local model = setmetatable(
        { jobs = {}, futures = {}, places = 0, path = server.folder .. "/" .. seed },
        Model
      )
      local log = { "seed " .. seed }
      queue:configure { paused = true }
      local ok, err = pcall(function()
        for step = 1, STEPS do
          math.randomseed(seed, step)
          local name, id = pick(CHOICES), pick(IDS)
          log[#log + 1] = name .. " " .. id
          steps[name](model, queue, id)
          helpers.eventually(
            function() return server:call("EXISTS", "tidepool:{default}:ended") == 0 end
          )
          compare(model, queue)
        end
        for _, id in ipairs(IDS) do
          steps.cancel_and_forget(model, queue, id)
          helpers.eventually(
            function() return server:call("EXISTS", "tidepool:{default}:ended") == 0 end
          )
        end
        -- Each future has the outcome of its own job, whatever became of the id.
        for future, known in pairs(model.futures) do
          local job, retries = known[1], known[2]
          future:wait(60)
          assert.equal(
            retries ~= job.retries and "failed" or job.state == "done" and job.value or job.state,
            outcome_of(future)
          )
        end
      end)
      assert(
        ok,
        table.concat(log, ", ") .. "\n" .. tostring(type(err) == "table" and err.message or err)
      )
    end
    for _, key in ipairs(server:call("KEYS", "*")) do
      assert.is_truthy(
        (" ready counts workers settings taken "):find(" " .. key:match "}:(.*)" .. " ", 1, true),
        key
      )
    end
  end)
end)
