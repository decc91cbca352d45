local helpers = require "spec.helpers"
local script, quote = helpers.script, helpers.quote

for name, interpreter in pairs(helpers.interpreters) do
  describe("a command, in " .. name .. ",", function()
    it("inherits only the descriptors that the process was started with", function()
      local run = script(
        [[
        local _ = { io.open "/dev/null", require("socket").bind("127.0.0.1", 0), io.popen("cat", "w") }
        local function list()
          local _ <close>, line = io.tmpfile(), "for n in 3 4 5 6 7 8 9; do [ ! -e /dev/fd/$n ] || echo $n; done"
          os.execute(line)
          io.write(io.popen(line):read "a")
          io.flush()
        end
        list()
        tidepool.new():submit(list):get()
      ]],
        interpreter,
        "3>&- 4>&- 5>&- 6>&- 7</dev/null 8>&- 9>&-"
      )
      assert.same({ status = 0, out = ("7\n"):rep(4), err = "" }, run)
    end)

    it("starts, and finds what the script wrote, while a task reads a pipe", function()
      local folder <close> = helpers.folder()
      local run = script(
        [[
        local fifo, path = ...
        local reading = tidepool.new():submit(function() return io.open(fifo):read "a" end)
        local pipe, file = io.open(fifo, "w"), io.open(path, "w")
        pipe:write(("x"):rep(1e6)) -- more than it holds, so the task is in its read
        file:write "unflushed"
        print(io.popen("cat " .. path):read "a", pipe:close() and #reading:get())
      ]],
        ("mkfifo %s; %s"):format(folder "fifo", interpreter),
        folder "fifo" .. " " .. folder "file"
      )
      assert.same({ status = 0, out = "unflushed\t1000000\n", err = "" }, run)
    end)

    for _, signal in ipairs { "HUP", "INT", "TERM" } do
      it("ends at SIG" .. signal .. " to the process group #needs_one_process", function()
        local folder <close> = helpers.folder()
        local fifo = folder "fifo"
        local run = script(
          ([[tidepool.new():submit(os.execute, "exec 3>%s; kill -%s -$PPID; exec sleep 1000"):wait()]]):format(
            fifo,
            signal
          ),
          ("mkfifo %s; setsid %s"):format(fifo, interpreter),
          ("& cat %s; wait $! || echo ended"):format(fifo)
        )
        assert.same({ 0, "ended\n" }, { run.status, run.out })
      end)
    end

    it("starts although an inherited descriptor is beyond the limit on open files", function()
      local run =
        script([[print(os.execute "true")]], "exec 9</dev/null; ulimit -n 8; " .. interpreter)
      assert.equal("true\texit\t0\n", run.out)
    end)

    it("may set the terminal from a task", function()
      local source = [[print(tidepool.new():submit(os.execute, "stty sane"):get())]]
      assert.matches("^true\texit\t0", helpers.script_on_terminal(source, interpreter).out)
    end)

    it("of the script takes Ctrl-C for itself, as in Lua", function()
      local run = script([[print(os.execute "kill -INT $PPID $$")]], interpreter)
      assert.same({ status = 0, out = "nil\tsignal\t2\n", err = "" }, run)
    end)
  end)

  describe("output, in " .. name .. ",", function()
    for _, call in ipairs { "print", "io.write", "io.stdout:write" } do
      it("by " .. call .. " ends when its reader does", function()
        local source = [[tidepool.new():submit(function() while true do %s "y\n" end end):get()]]
        local run = script(source:format(call), "{ " .. interpreter, "; echo $? >&2; } | head -1")
        assert.equal("y\n", run.out)
        assert.matches(
          interpreter == helpers.host and "^141\n$" or "stdout: Broken pipe.*1\n$",
          run.err
        )
      end)
    end

    it("from several tasks to the end of one file comes in whole lines", function()
      local folder <close> = helpers.folder()
      script(
        [[
        local path = ...
        tidepool.fixed(4):map(function(letter)
          local log = io.open(path, "a")
          for i = 1, 3000 do
            log:write("<", letter:rep(i % 100 == 0 and 9000 or 30), ">\n")
            log:write("<"):write(letter):write ">\n"
          end
        end, { "a", "b", "c", "d" })
      ]],
        interpreter,
        folder "log"
      )
      local whole = 0
      for line in io.lines(folder "log") do
        whole = whole + (line:find("^<" .. line:sub(2, 2) .. "+>$") and 1 or 0)
      end
      assert.equal(24000, whole)
    end)

    it("never goes to a descriptor of tidepool's when a standard stream is closed", function()
      local folder <close> = helpers.folder()
      local run = script(
        [[
        tidepool.trace(...)
        io.stderr:write(tostring(tidepool.inbox():pollfd() > 2))
        tidepool.new():submit(function() local _ <close> = io.popen "true" print "stray" end):get()
      ]],
        interpreter,
        quote(folder "trace") .. " <&- >&-"
      )
      assert.equal("true", run.err)
      assert.is_table((require("dkjson").decode(helpers.read(folder "trace"))))
    end)
  end)
end

describe("an application's own os.execute", function()
  it("is left in place", function()
    local source =
      "os.execute = math.abs io.popen = nil require 'tidepool' print(os.execute(-1), io.popen)"
    assert.equal("1\tnil\n", helpers.shell(helpers.stock_lua .. " -e " .. quote(source)).out)
  end)
end)
