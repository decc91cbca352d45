local helpers = require "spec.helpers"

for _, isolation in ipairs { "state", "process" } do
  describe("the child of a task's fork, under isolation = " .. isolation .. ",", function()
    it("ends with the task's function, and answers for no task #plain", function()
      local run = helpers.script(
        [[
        local probe = require "probe"
        local pool <close> = tidepool.single { isolation = ... }
        for index, ending in ipairs { "return", "os.exit(7)", "error 'lost'", "require('tidepool').metrics()" } do
          local future = pool:submit(function(finish)
            local child = probe.fork()
            if child > 0 then return probe.wait(child) >> 8 end
            io.write "child "
            return finish()
          end, load(ending))
          print(future:get(), pool:submit(math.abs, -index):get())
        end
      ]],
        nil,
        isolation
      )
      local last = isolation == "process" and 1 or 0
      assert.equal(("child 0\t1\nchild 7\t2\nchild 1\t3\nchild %d\t4\n"):format(last), run.out)
      helpers.contains(run.err, "a forked child of task")
    end)
  end)
end
