local helpers = require "spec.helpers"
local json = require(_VERSION == "Lua 5.4" and "cjson" or "dkjson") -- no cjson is packaged for 5.5
local tidepool = require "tidepool"

local function events(path, phase, name)
  local text, found = helpers.read(path), {}
  assert(utf8.len(text))
  for _, event in ipairs(json.decode(text).traceEvents) do
    if event.ph == phase and (not name or event.name == name) then found[#found + 1] = event end
  end
  return found
end

local function peak(counters, name)
  local highest = 0
  for _, event in ipairs(counters) do
    highest = math.max(highest, event.args[name])
  end
  return highest
end

describe("a trace", function()
  it("has one event for each batch, and for each run of a reduce", function()
    local folder <close> = helpers.folder()
    local pool <close> = tidepool.new()
    tidepool.trace(folder "run.json")
    pool:with({ name = "in batches", batch = 5 }):map(math.abs, tidepool.range(1, 10))
    pool:with({ name = "in runs", batch = 4 }):reduce(0, math.max, math.max, tidepool.range(1, 10))
    tidepool.trace(false)
    local text = helpers.read(folder "run.json")
    assert.same({ 2, 3 }, { helpers.count(text, '"in batches"'), helpers.count(text, '"in runs"') })
  end)

  it("has a track for each worker, a slice for each task, and counters", function()
    local folder <close> = helpers.folder()
    local gate <close> = helpers.gate()
    local pool = tidepool.new { name = "traced", max_workers = 2 }
    tidepool.trace(folder "trace")
    for _ = 1, 5 do
      pool:submit(gate.pass)
    end
    gate.open()
    pool:close()
    tidepool.trace(false)
    tidepool.trace(false)

    local slices, tracks = events(folder "trace", "X"), {}
    for _, track in ipairs(events(folder "trace", "M", "thread_name")) do
      tracks[track.tid] = track.args.name
    end
    assert.same({ "worker 1", "worker 2" }, tracks)
    assert.equal(5, #slices)
    for _, slice in ipairs(slices) do
      assert.matches("spec/helpers.lua:%d+$", slice.name)
      assert.is_true(
        slice.ts >= 0 and slice.dur > 0 and tracks[slice.tid] ~= nil and slice.args.outcome == "ok"
      )
    end
    assert.equal(2, peak(events(folder "trace", "C", "workers"), "workers"))
    assert.equal(3, peak(events(folder "trace", "C", "queued"), "queued"))
    assert.equal("traced", events(folder "trace", "M", "process_name")[2].args.name)
  end)

  it("keeps names as text", function()
    local folder <close> = helpers.folder()
    local pool <close> = tidepool.single()
    local names = { '"},{\\', "a\n\t\1é€😀", "\xE9 \xED\xA0\x80 \xF0\x9F" }
    tidepool.trace(folder "trace")
    for _, name in ipairs(names) do
      pool:with({ name = name }):submit(type, 1):get()
    end
    tidepool.trace(false)
    local slices = events(folder "trace", "X")
    assert.same({ names[1], names[2] }, { slices[1].name, slices[2].name })
    assert.matches("^é ", slices[3].name)
  end)

  it("streams to the file, and is finished at exit", function()
    local folder <close> = helpers.folder()
    local run = helpers.script(
      [[
      local pool = tidepool.single { queue_limit = 0, on_full = "caller" }
      local gate <close> = tidepool.channel()
      pool:submit(function() gate:receive() end)
      for i = 1, 1000 do pool:submit(type, i) end
      print(io.open(...):seek "end" > 0)
    ]],
      helpers.host .. " --trace " .. folder "trace",
      folder "trace"
    )
    assert.same({ "true\n", 1001 }, { run.out, #events(folder "trace", "X") })
  end)

  it("holds up no task, and no exit by a signal, when nobody reads it", function()
    local folder <close> = helpers.folder()
    os.execute("mkfifo " .. folder "fifo")
    local run = helpers.script(
      [[
      local pool = tidepool.new()
      for i = 1, 5000 do pool:submit(type, i) end
      pool:wait_idle()
      print(pool:stats().completed)
      require("probe").signal(15)
    ]],
      ("exec 3<>%s; %s --trace %s"):format(folder "fifo", helpers.host, folder "fifo")
    )
    assert.same({ 143, "5000\n" }, { run.status, run.out })
  end)

  it("reaches a slow reader whole", function()
    local folder <close> = helpers.folder()
    local run = helpers.script(
      [[
      tidepool.new():map(type, { string.byte(("x"):rep(5000), 1, -1) })
      io.open(..., "w"):close()
    ]],
      ("mkfifo %s; %s --trace /dev/stdout"):format(folder "done", helpers.host),
      ("%s | (cat %s; cat >%s)"):format(folder "done", folder "done", folder "trace")
    )
    assert.same({ "", 5000 }, { run.err, #events(folder "trace", "X") })
  end)

  it("says when it cannot be written", function()
    helpers.refuses("cannot write a trace to /nowhere/x: No such", tidepool.trace, "/nowhere/x")
    helpers.refuses("a path or false", tidepool.trace)
    tidepool.trace "/dev/full"
    helpers.refuses("incomplete: No space", tidepool.trace, false)
    helpers.contains(helpers.script("tidepool.trace '/dev/full'").err, "incomplete")
  end)
end)
