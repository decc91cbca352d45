local helpers = require "spec.helpers"
local tidepool = require "tidepool"

local function append(list, line) list[#list + 1] = line end
local function join(list, more) table.move(more, 1, #more, #list + 1, list) end

local function collect(...)
  local list = {}
  for line in ... do
    append(list, line)
  end
  return list
end

describe("tidepool.lines", function()
  local folder, pool
  before_each(function()
    folder, pool = helpers.folder(), tidepool.new { max_workers = 2 }
  end)
  after_each(function()
    pool:close()
    local _ <close> = folder
  end)

  it("agrees with io.lines wherever a file is cut", function()
    local PIECES = { "\n", "\n", "\r\n", "a", "é", "x\ry", ("long "):rep(30), "z\0" }
    for seed = 1, 150 do
      math.randomseed(seed)
      local pieces = { ("h"):rep(seed % 2 * 4096) .. "ead\n" } -- after which a zero byte is text
      for i = 2, math.random(1, 60) do
        pieces[i] = PIECES[math.random(#PIECES - 1 + seed % 2)]
      end
      pieces[#pieces + 1] = seed % 25 == 0 and ("wide"):rep(80000) .. "\nend" or nil
      local expected, skip = {}, seed % 3
      for line in io.lines(helpers.write(folder "plain", table.concat(pieces)), "L") do
        append(expected, (line:gsub("\r?\n$", "")))
      end
      expected = table.move(expected, skip + 1, #expected, 1, {})
      local path =
        helpers.write(folder "f", (seed % 2 == 0 and "\u{FEFF}" or "") .. table.concat(pieces))
      pool:configure { max_workers = 1 + seed % 4 }
      assert.same(expected, collect(tidepool.lines(path, { skip = skip })), seed)
      assert.same(
        expected,
        pool:reduce({}, append, join, tidepool.lines(path, { skip = skip })),
        seed
      )
    end
  end)

  it("reads empty files, and those of /proc", function()
    for _, text in ipairs { "", "\u{FEFF}" } do
      local path = helpers.write(folder "empty", text)
      assert.same({}, collect(tidepool.lines(path)))
      assert.same({}, pool:reduce({}, append, join, tidepool.lines(path)))
    end
    local path = "/proc/self/limits"
    assert.same(collect(io.lines(path)), pool:reduce({}, append, join, tidepool.lines(path)))
  end)

  it("goes on from where an open file, or its own first lines, have been read to", function()
    local path = helpers.write(folder "table.csv", "name\na\nb\n")
    local file <close> = io.open(path)
    local pipe <close> = io.popen("cat " .. path)
    for _, stream in ipairs { file, pipe } do
      assert.equal("name", stream:read())
      assert.same({ "a", "b" }, pool:reduce({}, append, join, tidepool.lines(stream)))
    end
    local lines = tidepool.lines(path)
    assert.equal("name", lines())
    local err = helpers.raised(pool.map, pool, function(line) assert(line == "a") end, lines)
    helpers.contains(err.message, "(line 3 of " .. path .. ")")
    helpers.refuses("call tidepool.lines again", pool.reduce, pool, {}, append, join, lines)
  end)

  it("does not hold back what a pipe has given", function()
    os.execute("mkfifo " .. folder "fifo")
    for _, batch in ipairs { false, true, 100 } do
      local pipe <close> =
        io.popen(("echo one; read answer < %s; echo $answer"):format(folder "fifo"))
      local seen = {}
      for index, _, value in pool:with({ batch = batch }):imap(string.upper, tidepool.lines(pipe)) do
        seen[index] = value
        if index == 1 then helpers.write(folder "fifo", "two\n") end
      end
      assert.same({ "ONE", "TWO" }, seen)
    end
  end)

  it("names what is wrong with a file", function()
    for reason, path in pairs {
      ["No such file"] = folder "missing",
      ["Is a directory"] = folder.path,
      ["is in UTF-16"] = helpers.write(folder "notepad", "\xFF\xFEa\0\r\0\n\0"),
      ["in UTF-16. Save it as UTF-8"] = helpers.write(folder "no mark", "\0a\0b\0\n"),
      ["end in CR alone"] = helpers.write(folder "old mac", "a,b\r1,2\r"),
    } do
      local err = helpers.raised(tidepool.lines, path)
      helpers.contains(err, reason)
      helpers.contains(err, path)
    end
    helpers.refuses("takes a path or an open file (got nil)", tidepool.lines)
    helpers.refuses("did you mean 'skip'", tidepool.lines, "README.md", { skp = 1 })
  end)

  it("refuses a line past its limit #plain", function()
    local path = helpers.write(folder "huge", "first\n" .. ("x"):rep((64 << 20) + 1))
    helpers.refuses(
      "line 2 of " .. path .. ": a line is longer than the limit of 64 MiB",
      collect,
      tidepool.lines(path)
    )
    local err = helpers.raised(pool.reduce, pool, {}, append, join, tidepool.lines(path))
    assert.equal(2, err.index)
  end)

  it("gives no wrong line of a file that grows or shrinks", function()
    local text = ("0123456789\n"):rep(30000)
    local function read_while(change, tail)
      local path = helpers.write(folder "log", text .. tail)
      local lines = tidepool.lines(path)
      change(path)
      return pcall(pool.reduce, pool, {}, append, join, lines)
    end
    local function add(more)
      return function(path) io.open(path, "a"):write(more):close() end
    end
    local _, lines = read_while(add "56789\nlater\n", "01234")
    assert.same({ 30001, "0123456789" }, { #lines, lines[#lines] })
    _, lines = read_while(add "567", "01234")
    assert.same({ 30000, "0123456789" }, { #lines, lines[#lines] })
    local ok, err = read_while(function(path) helpers.write(path, text:sub(1, 200005)) end, "")
    assert.is_false(ok)
    helpers.contains(err.message, "shortened or replaced")

    local path = helpers.write(folder "log", text)
    ok, err = pcall(function()
      for line in tidepool.lines(path) do
        assert(line == "0123456789", line)
        if text then text = not helpers.write(path, ("rotated\n"):rep(50000)) end
      end
    end)
    helpers.contains(not ok and err, "shortened or replaced")
  end)

  it("is read by the caller for a sandbox, whose tasks cannot open it", function()
    local sandbox <close> =
      tidepool.new { sandbox = true, isolation = os.getenv "ISOLATION" or "state" }
    local path = helpers.write(folder "f", "a\nb\n")
    assert.same({ "a", "b" }, sandbox:reduce({}, append, join, tidepool.lines(path)))
    helpers.contains(
      helpers.failure(sandbox:submit(tidepool.lines, path)),
      "not allowed in a sandbox"
    )
  end)
end)

describe("tidepool.range", function()
  it("gives what a numeric for does", function()
    local MOST, LEAST = math.maxinteger, math.mininteger
    for _, case in ipairs {
      { 1, 3, 1 },
      { 3, 1, 1 },
      { 10, 1, -4 },
      { 1, 3.9, 1 },
      { 3, -0.5, -1 },
      { 1, -math.huge, 1 },
      { MOST - 2, math.huge, 1 },
      { LEAST + 2, LEAST, -1 },
      { LEAST, MOST, MOST },
      { MOST, LEAST, LEAST },
      { LEAST, MOST, 1 << 62 },
    } do
      local expected, range = {}, tidepool.range(table.unpack(case))
      for i = case[1], case[2], case[3] do
        append(expected, i)
      end
      assert.same(expected, collect(range))
      assert.same(expected, table.move(range, 1, #range, 1, {}))
      assert.is_nil(range[#expected + 1])
    end
  end)

  it("travels, and refuses what is not a whole number", function()
    local pool <close> = tidepool.new()
    assert.equal(5, pool:submit(function(range) return #range end, tidepool.range(1, 5)):get())
    helpers.refuses("step cannot be 0", tidepool.range, 1, 2, 0)
    helpers.refuses("first value must be a whole number (got 0.5)", tidepool.range, 0.5, 2)
    helpers.refuses("last value must be a whole number (got nil)", tidepool.range, 10)
  end)
end)
