local helpers = require "spec.helpers"
local tidepool = require "tidepool"

local function sh(line, options) return tidepool.run({ "sh", "-c", line }, options) end

describe("tidepool.run", function()
  it("gives the status and both outputs", function()
    assert.same({ ok = true, code = 0, stdout = "", stderr = "" }, tidepool.run { "cat" })
    assert.same(
      { ok = false, code = 3, stdout = "a\n", stderr = "b\n" },
      sh "echo a; echo b >&2; exit 3"
    )
    assert.same({ ok = false, signal = 9, stdout = "", stderr = "" }, sh "kill -9 $$")
  end)

  it("passes any argument as text, from a task too", function()
    local pool <close> = tidepool.new()
    local words = { "printf", "[%s]", "a b", "", "$HOME; `x` *", "'\"\n", "\xff", 12 }
    assert.equal(
      "[a b][][$HOME; `x` *]['\"\n][\xff][12]",
      pool:submit(tidepool.run, words):get().stdout
    )
  end)

  it("takes a directory, and variables that are added to the present ones", function()
    local folder <close> = helpers.folder()
    sh("mkdir 'é x'; printf '#!/bin/sh\\necho mine' > own; chmod +x own", { cwd = folder.path })
    local options = { cwd = folder "é x", env = { ADDED = "a=b", HOME = 5 } }
    local expected = ("%s a=b 5 %s\n"):format(folder "é x", os.getenv "PATH")
    assert.equal(expected, sh("echo $PWD $ADDED $HOME $PATH", options).stdout)
    assert.equal(
      "mine\n",
      tidepool.run({ "own" }, { env = { PATH = "/no:" .. folder.path } }).stdout
    )
    assert.equal("mine\n", tidepool.run({ "./own" }, { cwd = folder.path }).stdout)
  end)

  it("moves 100 MB in and out, and survives a command that reads none of it", function()
    local input = ("0123456\0\r\n"):rep(helpers.is_sanitized and 1e5 or 1e7)
    local result = tidepool.run({ "tee", "/dev/stderr" }, { input = input })
    assert.is_true(result.stdout == input and result.stderr == input)
    assert.is_true(tidepool.run({ "true" }, { input = input }).ok)
  end)

  it("raises, with the cause, if the command cannot start", function()
    local folder <close> = helpers.folder()
    helpers.refuses("'no such thing': no such program in PATH", tidepool.run, { "no such thing" })
    helpers.refuses("cwd '/no' is not a directory", tidepool.run, { "true" }, { cwd = "/no" })
    helpers.write(folder "script", "#!/bin/sh\r\necho\r\n")
    helpers.refuses("Permission denied", tidepool.run, { folder "script" })
    tidepool.run { "chmod", "+x", folder "script" }
    helpers.refuses("ends in CRLF", tidepool.run, { folder "script" })
  end)

  it("names a bad argument or option", function()
    helpers.refuses("takes a list of words", tidepool.run, "ls -l")
    helpers.refuses("takes a list of words", tidepool.run, {})
    helpers.refuses("word 2 of the command must be a string", tidepool.run, { "ls", nil, "x" })
    helpers.refuses("word 2 of the command cannot hold a zero byte", tidepool.run, { "ls", "a\0" })
    helpers.refuses("options go in a second table", tidepool.run, { "ls", cwd = "/" })
    helpers.refuses("did you mean 'input'", tidepool.run, { "ls" }, { inptu = "" })
    helpers.refuses("'A=B', which cannot name", tidepool.run, { "ls" }, { env = { ["A=B"] = 1 } })
    local sandbox <close> =
      tidepool.new { sandbox = true, isolation = os.getenv "ISOLATION" or "state" }
    helpers.contains(helpers.failure(sandbox:submit(tidepool.run, { "true" })), "sandbox")
  end)

  it("answers a stop with SIGTERM to the whole group, and then SIGKILL", function()
    local folder <close>, pool = helpers.folder(), tidepool.new()
    local line = [[
      (trap 'echo > termed' TERM; echo > ready; while :; do sleep 0.01; done) & echo $! > child
      trap '' TERM; wait
    ]]
    local future = pool:submit(sh, line, { cwd = folder.path })
    helpers.eventually(
      function() return sh("test -s child -a -s ready", { cwd = folder.path }).ok end
    )
    future:cancel()
    assert.equal("cancelled", helpers.failure(future).kind)
    assert.is_true(pool:close() and pool:join())
    assert.equal("\n", helpers.read(folder "termed"))
    local status = ("/proc/%d/status"):format(helpers.read(folder "child"))
    helpers.eventually(function() return not tidepool.run { "grep", "State:.[RS]", status }.ok end)
  end)

  it("counts its output against memory_limit", function()
    local pool <close> = tidepool.new { memory_limit = 1e6 }
    assert.equal("memory", helpers.failure(pool:submit(tidepool.run, { "yes" })).kind)
  end)

  for name, interpreter in pairs(helpers.interpreters) do
    it("lets Ctrl-C end the script and the command, in " .. name, function()
      local source = [[print(pcall(tidepool.run, { "sh", "-c", "kill -INT $PPID; sleep 1000" }))]]
      assert.matches("^false\t.*interrupted", helpers.script(source, interpreter).out)
    end)
  end
end)
