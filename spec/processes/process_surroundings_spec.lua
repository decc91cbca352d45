local helpers = require "spec.helpers"
local native = require "native"
local probe = require "probe"
local tidepool = require "tidepool"

local PRELUDE = [[
  local native, probe = require "native", require "probe"
  local function processes(options)
    options = options or {}
    options.isolation, options.max_workers = "process", options.max_workers or 1
    return tidepool.new(options)
  end
]]

local function script(source, ...) return helpers.script(PRELUDE .. source, ...) end

local function prints(expected, ...)
  assert.same({ status = 0, out = expected, err = "" }, script(...))
end

local function has_namespaces() return helpers.shell("unshare -rmpf --mount-proc true").status == 0 end

describe("worker processes #needs_own_executor", function()
  it("leave a signal that is meant for the whole job to the script", function()
    local pool <close> = tidepool.single { isolation = "process" }
    local gate <close> = helpers.gate()
    local id = pool:submit(native.id):get()
    local future = pool:submit(gate.pass, "finished")
    gate.await_arrivals(1)
    for _, signal in ipairs { 1, 2, 10, 12, 15 } do
      assert(probe.signal(signal, id))
    end
    gate.open()
    assert.same({ "finished", id }, { future:get(), pool:submit(native.id):get() })
  end)

  it(
    "share the work when descriptors do not suffice for all #plain",
    function()
      prints(
        "60\ttrue\n",
        [[
      local pool <close>, gate, futures = processes { max_workers = 12 }, tidepool.channel(), {}
      for i = 1, 60 do futures[i] = pool:submit(function() return gate:receive() or i end) end
      while pool:stats().retired == 0 do tidepool.sleep(0.001) end
      gate:close()
      print(#tidepool.all(futures), pool:stats().failed == 0)
    ]],
        "ulimit -n 20; " .. helpers.host
      )
    end
  )

  it("follow the script's directory, also when that is renamed or removed", function()
    local folder <close> = helpers.folder()
    prints(
      "/old\n/new\n1\n/\n",
      [[
      local lfs, folder = require "lfs", ...
      local pool <close> = processes { max_tasks = 2 }
      assert(lfs.mkdir(folder .. "/old") and lfs.chdir(folder .. "/old"))
      print(pool:submit(lfs.currentdir):get():match "/%a+$")
      assert(os.rename(folder .. "/old", folder .. "/new"))
      print(pool:submit(lfs.currentdir):get():match "/%a+$")
      assert(lfs.rmdir(folder .. "/new"))
      print(pool:submit(math.abs, -1):get())
      assert(lfs.chdir "/")
      print(pool:submit(lfs.currentdir):get())
    ]],
      nil,
      folder.path
    )
  end)

  it(
    "have the script's locale at the hand-over",
    function()
      prints(
        "C\tC.UTF-8\n",
        [[
      local pool <close> = processes()
      local before = pool:submit(os.setlocale)
      os.setlocale "C.UTF-8"
      print(before:get(), pool:submit(os.setlocale):get())]]
      )
    end
  )

  it("each start in their own folder, though more wait than there are descriptors", function()
    local folder <close> = helpers.folder()
    prints(
      "300\n",
      [[
      local lfs, folder, gate, futures, right = require "lfs", ..., tidepool.channel(), {}, 0
      local pool <close> = processes { max_workers = 1 }
      pool:submit(function() return gate:receive() end)
      for i = 1, 300 do
        assert(lfs.mkdir(folder .. "/" .. i) and lfs.chdir(folder .. "/" .. i))
        futures[i] = pool:submit(lfs.currentdir)
      end
      gate:close()
      for i, path in ipairs(tidepool.all(futures)) do right = right + (path:match "%d+$" == tostring(i) and 1 or 0) end
      print(right)]],
      "ulimit -n 200; " .. helpers.host,
      folder.path
    )
  end)

  it(
    "do not take the classes of their own workers for theirs",
    function()
      prints(
        "theirs\n",
        [[
      local pool <close> = processes()
      print(pool:submit(function()
        local inner <close>, Mine = tidepool.new { isolation = "process", reuse_state = true }, { name = "mine" }
        Mine.__index = Mine
        return inner:submit(function()
          local Theirs = { name = "theirs" }
          Theirs.__index = Theirs
          return setmetatable({}, Theirs)
        end, setmetatable({}, Mine)):get().name
      end):get())]]
      )
    end
  )

  it("keep a variable that a module sets, and a locale, for that task alone", function()
    local folder <close> = helpers.folder()
    helpers.write(folder "dotenv.lua", "require('native').setenv('MODE', 'set') return {}")
    prints(
      "set\tC.UTF-8\nnil\tC\n",
      [[
      package.path = ... .. ";" .. package.path
      local pool <close> = processes { init = function() end }
      print(pool:submit(function() return require "dotenv" and os.getenv "MODE", os.setlocale "C.UTF-8" end):get())
      print(pool:submit(function() return os.getenv "MODE", os.setlocale() end):get())
    ]],
      nil,
      helpers.quote(folder "?.lua")
    )
  end)

  it(
    "lose no line that they wrote before they were killed",
    function()
      prints(
        "written\ncrashed\n",
        [[
      print(select(2, processes():submit(function() io.write "written\n" probe.signal(9) end):result()).kind)
    ]]
      )
    end
  )

  it("are cancelled at a close if they wait for what nothing can bring", function()
    local run = script [[
      local pool = processes()
      local future = pool:submit(function()
        local own <close>, results = tidepool.new(), tidepool.channel()
        own:submit(function() results:send(1) end)
        for _ in results:each() do end
      end)
      print(pool:close(), future:status())
    ]]
    assert.equal("false\tcancelled\n", run.out)
    helpers.contains(run.err, "a wait that nothing can end")
  end)

  it(
    "raise at a deep recursion in C, however small the script's stack is #plain",
    function()
      prints(
        "false\tC stack overflow\n",
        [[
      local function deeper() return (("x"):gsub(".", deeper)) end
      local ok, err = processes():submit(pcall, deeper):get()
      print(ok, err:match "C stack overflow")
    ]],
        "ulimit -s 256; " .. helpers.host
      )
    end
  )

  it(
    "keep their own threads off the link while a channel or a store crosses",
    function()
      prints(
        "",
        [[
      local pool <close> = processes()
      for round = 1, 20 do
        local out = tidepool.channel()
        local ok, err = pool:submit(function()
          local inner <close>, started = tidepool.single(), tidepool.channel()
          local crossing = round % 2 == 0 and tidepool.channel() or tidepool.store()
          local future = inner:submit(function()
            local large = { ("x"):rep(2000):byte(1, -1) }
            started:send(true)
            while true do
              if round % 2 == 0 then crossing:send(large) else crossing:set(1, large) end
            end
          end)
          started:receive()
          out:send(crossing)
          return future:result()
        end):get()
        assert(not ok and err.kind == "transfer", tostring(err))
      end
    ]]
      )
    end
  )

  it("get one copy of a shared table, whichever parts of it cross", function()
    local pool <close> = tidepool.single { isolation = "process" }
    local nodes = {}
    for i = 1, 2000 do
      nodes[i] = { id = i }
    end
    for i = 1, 2000 do
      nodes[i].next = nodes[i % 2000 + 1]
    end
    local ring = tidepool.share(nodes)
    for index, node in ipairs(pool:map(function(node) return node.next end, ring)) do
      assert.is_true(node == ring[index % 2000 + 1])
    end
    local tree, left = pool
      :submit(function()
        local made = tidepool.share { left = { 1 } }
        return made, made.left
      end)
      :get()
    assert.is_true(tree.left == left and pool:submit(function() return tree.left == left end):get())
  end)

  it("report the bytes that a moved file could not write", function()
    local pool <close> = tidepool.single { isolation = "process" }
    local file = assert(io.open("/dev/full", "w")):write "header"
    local back = pool:submit(tidepool.move, tidepool.move(file)):get()
    assert.same({ nil, "No space left on device", 28 }, { back:close() })
  end)

  it("end with the script, even after they have changed their user #plain", function()
    local run = script [[
      local pool = processes()
      print(pool:submit(function() native.become_nobody() return native.id() end):get())
      local started = tidepool.channel()
      pool:submit(function() started:send(true) native.block() end)
      probe.signal(started:receive() and 9)
    ]]
    helpers.eventually(function()
      local file <close> = io.open(("/proc/%d/stat"):format(tonumber(run.out)))
      return not file or not (file:read "a" or ""):find "%) [^Z]"
    end)
  end)

  if not has_namespaces() then return pending "in namespaces, which this system does not allow" end

  it("start without /proc #plain", function()
    local hiding = "unshare -rm sh -c 'mount -t tmpfs none /proc && exec \"$@\"' sh "
    prints("1\n", "print(processes():submit(math.abs, -1):get())", hiding .. helpers.host)
  end)

  it("leave no zombie when the command is a container's first process #plain", function()
    local run = script(
      [[
      local pool <close> = processes()
      for _ = 1, 5 do pool:submit(os.execute, "sleep 1000 & kill -KILL $PPID"):result() end
      repeat
        local count = 0
        for id in require("lfs").dir "/proc" do count = count + (tonumber(id) and 1 or 0) end
        tidepool.sleep(0.001)
      until count <= 2
      probe.signal(15, 1)
      tidepool.sleep(1000)
    ]],
      "unshare -rmpf --mount-proc " .. helpers.host
    )
    assert.equal(128 + 15, run.status)
  end)
end)

describe("a program that takes the signal which stops tasks #plain", function()
  local SOURCE = [[
    local pool = tidepool.single { isolation = arg[1], timeout = 0.01 }
    native.take_signal(23, arg[2] == "handler")
    local _, err = pool:submit(function() while true do end end):result()
    print(err.kind, pool:stats().stuck, err.message:match "taken over (%u+).*TIDEPOOL_SIGNAL")
  ]]

  it(
    "still stops them if it only resets it",
    function() prints("timeout\t0\tnil\n", SOURCE, nil, "state") end
  )

  it(
    "still stops a worker process",
    function() prints("timeout\t0\tnil\n", SOURCE, nil, "process handler") end
  )

  it("is told which signal it took, and can name another", function()
    prints("timeout\t1\tSIGURG\n", SOURCE, nil, "state handler")
    prints("timeout\t0\tnil\n", SOURCE, "TIDEPOOL_SIGNAL=USR2 " .. helpers.host, "state handler")
    helpers.contains(
      script(SOURCE, "TIDEPOOL_SIGNAL=KILL " .. helpers.host).err,
      "TIDEPOOL_SIGNAL must name"
    )
  end)
end)

describe("a limit on the size of files #plain #needs_own_executor", function()
  it("leaves arrays on threads, and worker processes that can be stopped", function()
    local run = script(
      [[
      local pool = processes { timeout = 0.05 }
      local _, err = pool:submit(function() while true do end end):result()
      os.exit(err.kind == "timeout" and pool:with({ timeout = 60 }):submit(math.abs, -1):get() + #tidepool.array("u8", 6))
    ]],
      "prlimit --fsize=0 " .. helpers.host
    )
    assert.equal(7, run.status)
  end)
end)
