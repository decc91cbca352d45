local helpers = require "spec.helpers"
local jobs = require "jobs"
local open_site = require "spec.queues.site"
local redis = require "tidepool.redis"
local tidepool = require "tidepool"
local unix = require "socket.unix"

-- Passes bytes on both ways. For each true from `cuts`, it drops the connection of the next script in
-- the place of its reply.
local function relay(path, server_path, cuts, ready)
  local socket, listener = require "socket", unix.stream()
  assert(listener:bind(path))
  assert(listener:listen())
  ready:send(true)
  local peers, doomed = {}, {}
  while true do
    local watched = { listener }
    for one in pairs(peers) do
      watched[#watched + 1] = one
    end
    for _, from in ipairs((socket.select(watched, nil, 0.05))) do
      if from == listener then
        local client, server = listener:accept(), unix.stream()
        assert(server:connect(server_path))
        peers[client], peers[server] = server, client
      elseif peers[from] then
        from:settimeout(0)
        local to, _, problem, bytes = peers[from], from:receive "*a"
        if problem ~= "timeout" or doomed[from] then
          peers[from], peers[to] = nil, nil
          from:close()
          to:close()
        else
          doomed[to] = bytes:find "EVALSHA" and cuts:receive(0)
          to:settimeout(nil)
          to:send(bytes)
        end
      end
    end
  end
end

-- A queue whose rights a spec can take away, and the function that does so.
local function connect_as_user(site)
  local function set_rights(...) site.server:call("ACL", "SETUSER", "client", ...) end
  set_rights("on", ">word", "~*", "&*", "+@all")
  return redis.connect("unix://client:word@" .. site.server.path), set_rights
end

local function await_subscriber(server)
  helpers.eventually(function() return server:call("PUBSUB", "CHANNELS")[1] end)
  return server:call("PUBSUB", "CHANNELS")[1]
end

describe("a result that is not kept #needs_own_executor", function()
  for _, trouble in ipairs { "none", "no second subscription", "the first is then closed" } do
    it("reaches a client that subscribes anew; further trouble: " .. trouble, function()
      local site <close>, direct, server = open_site()
      local queue <close>, set_rights = connect_as_user(site)
      local futures = {}
      for place = 1, 4 do
        local view = queue:with { keep_results = 0, id = place > 1 and place or nil }
        futures[place] = view:submit(jobs.echo, place)
      end
      await_subscriber(server)
      set_rights("-subscribe", "-evalsha") -- holds the listener between two subscriptions
      helpers.eventually(
        function()
          return server:call("INFO", "commandstats"):find "_subscribe:%C*rejected_calls=[1-9]"
        end
      )
      site:serve()
      helpers.eventually(function() return direct:stats().completed == 4 end)
      if trouble == "the first is then closed" then
        server:call("CLIENT", "KILL", "TYPE", "pubsub")
      end
      set_rights(trouble == "no second subscription" and "+evalsha" or "+@all")
      assert.same({ 1, 2, 3, 4 }, tidepool.all(futures, 60))
    end)
  end

  it("is its own, though a later job has its id", function()
    local site <close>, queue, server = open_site()
    local key, other, first =
      "tidepool:{default}:job:again", site:connect(), queue:submit(jobs.echo)
    local channel = await_subscriber(server)
    other:future(first:id()):cancel()
    assert.is_true(first:wait(60)) -- so the listener has asked what it does as it starts
    local future = queue:with({ id = "again", keep_results = 0 }):submit(jobs.echo, "own")
    server:call("DEL", key)
    other:with({ id = "again" }):submit(jobs.echo, "later")
    local told = server:call("HGET", key, "clients")
    server:call("PUBLISH", channel, "\x93\xa5again\xa4done\xa5\x91\xa3own")
    assert.equal("own", future:get(60))
    assert.equal(told, server:call("HGET", key, "clients"))
  end)

  it("is the last under its id, though an earlier job's notice is read late", function()
    local _ <close>, queue, server = open_site()
    local future = queue:with({ id = "again", keep_results = 0 }):submit(jobs.echo)
    await_subscriber(server)
    local both_end = [[
      redis.call('DEL', KEYS[1])
      for _, result in ipairs({ 'earlier', 'own' }) do
        local notice = cmsgpack.pack({ 'again', 'done', cmsgpack.pack({ result }) })
        redis.call('PUBLISH', redis.call('PUBSUB', 'CHANNELS')[1], notice)
      end]]
    server:call("EVAL", both_end, 1, "tidepool:{default}:job:again")
    assert.equal("own", future:get(60))
  end)

  it("comes in its notice though it is large, as does one that is kept for a moment", function()
    local site <close>, _, server = open_site()
    local queue <close>, set_rights = connect_as_user(site)
    local large, futures = ("x"):rep(20000), {}
    for place, seconds in ipairs { 0, 0.999 } do
      futures[place] = queue:with({ keep_results = seconds }):submit(jobs.echo, large)
    end
    await_subscriber(server)
    set_rights "-evalsha" -- so it cannot ask
    site:serve()
    assert.same({ large, large }, { futures[1]:get(60), futures[2]:get(60) })
  end)
end)

describe("a queue's client #needs_own_executor", function()
  it("answers as if a reply that was lost had arrived", function()
    local site <close>, direct, server = open_site()
    local path, cuts, ready = server.folder .. "/relay", tidepool.channel(), tidepool.channel()
    local pool = tidepool.new { isolation = "state" }
    local _ <close> = setmetatable({}, { __close = function() pool:close(0) end })
    pool:submit(relay, path, server.path, cuts, ready)
    assert(ready:receive(60))
    local queue = redis.connect("unix://" .. path)
    local function with_lost_reply(method, ...)
      cuts:send(true)
      local result = queue[method](queue, ...)
      assert.equal(0, #cuts)
      return result
    end
    site:serve()
    local tries = server.folder .. "/tries"
    helpers.failure(direct:with({ id = "a" }):submit(jobs.fail_until, tries, 100))
    helpers.failure(with_lost_reply("retry", "a"))
    assert.equal(2, jobs.runs(tries))
    queue:close()
    queue = redis.connect("unix://" .. path)
    assert.is_true(with_lost_reply("forget", "a"))
    assert.is_nil(direct:future "a")
    queue:close()
  end)

  it("gives up `all` at its timeout while the server hangs, without a word from it", function()
    local _ <close>, queue, server = open_site()
    local futures = { queue:submit(jobs.echo), queue:submit(jobs.echo), queue:submit(jobs.echo) }
    server.program:signal "STOP"
    assert.equal("pending", helpers.raised(tidepool.all, futures, 0.01).kind)
    server.program:signal "CONT"
    assert.equal("queued", futures[3]:status())
  end)

  it("listens before its first job can end", function()
    local _ <close>, queue, server = open_site()
    queue:submit(jobs.echo)
    assert.equal(1, #server:call("PUBSUB", "CHANNELS"))
  end)

  it("reads the notice of a job that is not kept before it calls the job lost", function()
    local _ <close>, queue, server = open_site()
    local kept_no_more, lost = queue:submit(jobs.echo), queue:submit(jobs.echo)
    -- The first notice makes the client ask the server, which has neither job by then.
    local script = [[
      local channel, first, second = unpack(ARGV)
      redis.call('DEL', 'tidepool:{default}:job:' .. first, 'tidepool:{default}:job:' .. second)
      redis.call('PUBLISH', channel, cmsgpack.pack { first, 'done', false, second, 'done', false })
      redis.call('PUBLISH', channel, cmsgpack.pack { first, 'done', cmsgpack.pack { 7 } })]]
    server:call(
      "EVAL",
      script,
      0,
      server:call("PUBSUB", "CHANNELS")[1],
      kept_no_more:id(),
      lost:id()
    )
    assert.equal(7, kept_no_more:get(60))
    assert.equal("unavailable", helpers.failure(lost).kind)
  end)

  it("does not grow with the futures that it drops #plain", function()
    local _ <close>, _, server = open_site()
    local script = [[
      local queue = require("tidepool.redis").connect(arg[1])
      local client = debug.getregistry()["tidepool.redis"]("client").list_open()[1]
      for i = 1, 8000 do
        queue:after(1000, "jobs.echo")
        if i % 100 == 0 then collectgarbage() end
      end
      print(#client.watch.futures)]]
    assert.is_true(tonumber(helpers.script(script, nil, server.url).out) < 3000)
  end)

  it("leaves a job no list of all the connections that have asked for it", function()
    local _ <close>, queue, server = open_site()
    queue:with({ id = "polled" }):after(1000, jobs.echo)
    for _ = 1, 150 do
      local poller <close> = redis.connect(server.url)
      assert(poller:future "polled")
    end
    assert.is_true(server:call("HSTRLEN", "tidepool:{default}:job:polled", "clients") < 1000)
  end)

  it("names a server that has too many clients, and not its password", function()
    local _ <close>, _, server = open_site()
    server:call("ACL", "SETUSER", "ann", "on", ">secret", "~*", "&*", "+@all")
    server:call("CONFIG", "SET", "maxclients", 1)
    helpers.refuses("max number of clients", redis.connect, "unix://ann:secret@" .. server.path)
  end)
end)
