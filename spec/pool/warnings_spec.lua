local helpers = require "spec.helpers"

describe("a starved pool", function()
  it("names the tasks that wait for each other's pools, and their lines", function()
    local folder <close> = helpers.folder()
    helpers.script(
      [[
      local left, right = tidepool.single { name = "left", isolation = "state" }, tidepool.single { name = "right", isolation = "state" }
      local arrived, gate = tidepool.channel(), tidepool.channel()
      local function ask(other)
        arrived:send(true) gate:receive()
        other:with({ name = "answer" }):submit(type, 1):get()
      end
      left:with({ name = "ask" }):submit(ask, right) right:submit(ask, left)
      arrived:receive() arrived:receive() gate:close()
      repeat tidepool.sleep(0.05) until io.open(...):read "a":find "pool 'left' is"
      left:shutdown_now() right:shutdown_now()
    ]],
      nil,
      ("%s 2>%s"):format(folder "err", folder "err")
    )
    local warning = helpers.read(folder "err"):match "pool 'left' is starved[^\n]*"
    assert.matches("task 'ask' waits at %S+job.lua:5 for task 'answer' of pool 'right'", warning)
    assert.not_matches("max_workers", warning)
  end)

  it("says once that the system allows a cached pool no more threads #plain", function()
    local source = [[
      local pool <close>, gate = tidepool.cached { isolation = "state" }, tidepool.channel()
      for _ = 1, 400 do pool:submit(function() gate:receive() end) if pool:stats().queued > 5 then break end end
      gate:close()
    ]]
    local run = helpers.script(source, "ulimit -v 300000; " .. helpers.host)
    assert.equal(0, run.status)
    assert.equal(1, helpers.count(run.err, "is starved: the system's limit on threads"))
  end)
end)
