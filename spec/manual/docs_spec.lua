local helpers = require "spec.helpers"
local lfs = require "lfs"
local tidepool = require "tidepool"

local pages = { "README.md" }
for name in lfs.dir "docs" do
  if name:find "%.md$" then pages[#pages + 1] = "docs/" .. name end
end

-- A block says what it prints in comments that start with an arrow.
local function promised(code, arrow)
  local lines = {}
  for line in code:gmatch(arrow) do
    lines[#lines + 1] = line .. "\n"
  end
  return table.concat(lines)
end

local function check(run, expected)
  assert.same(
    { status = 0, out = expected, err = "" },
    { status = run.status, out = run.out:gsub("\t", " "), err = run.err }
  )
end

for _, page in ipairs(pages) do
  local text = helpers.read(page)
  local function heading_before(place) return ("\n" .. text:sub(1, place)):match ".*\n#+ ([^\n]*)" end
  describe(page .. " #needs_own_executor", function()
    for place, code in text:gmatch "()```lua\n(.-)```" do
      it(
        "has a working Lua example under " .. heading_before(place),
        function() check(helpers.script(code), promised(code, "%-%-> ([^\n]*)")) end
      )
    end

    for place, code in text:gmatch "()```c\n(.-)```" do
      it("has a working C example under " .. heading_before(place) .. " #plain", function()
        local folder <close> = helpers.folder()
        helpers.write(folder "example.c", code)
        local command = "${CC:-cc} $CPPFLAGS -Wall -Wextra -Werror -Isrc %s %s/lib/libtidepool.a "
          .. "$(pkg-config --cflags --libs %s) -pthread -ldl -lm $LDFLAGS -o %s && %s"
        local lua_package = os.getenv "TIDEPOOL_LUA_PC" or "lua5.4"
        local run = helpers.shell(
          command:format(folder "example.c", helpers.build, lua_package, folder "a", folder "a")
        )
        check(run, promised(code, "/%* %-> (.-) %*/"))
      end)
    end

    it("links only to files that exist", function()
      local missing = {}
      for target in text:gmatch "%]%(([^)#:]+)[#)]" do
        if not lfs.attributes(page:gsub("[^/]*$", "", 1) .. target) then
          missing[#missing + 1] = target
        end
      end
      assert.same({}, missing)
    end)
  end)
end

describe("the guide's table of loops #needs_own_executor", function()
  local SCRIPT = [[
    local pool <close> = tidepool.new()
    local xs, ys, rows = { 3, 1, 4, 1, 5 }, {}, { { x = 1 }, { x = 2 } }
    local n, sum, memo, out, path = 50, 0, {}, io.tmpfile(), "LICENSE"
    local function f(x) return x .. x end
    local function keep(x) return x > 2 end
    local function add(a, b) return a + b end
    local function memoized(x) memo[x] = memo[x] or f(x) return memo[x] end
    %s
    out:seek "set"
    print(table.concat(ys, " "), sum, rows[2].y, out:read "a")]]
  local untouched = helpers.script(SCRIPT:format "").out
  local text = helpers.read "docs/guide.md"
  for shape, serial, pooled in
    text:match("| a loop that .-\n\n"):gmatch "| (%C-) | `(%C-)` | `(%C-)` |\n"
  do
    it("is right for one that " .. shape, function()
      local expected = helpers.script(SCRIPT:format(shape:find "random" and pooled or serial)).out
      assert.not_equal(untouched, expected)
      assert.same({ status = 0, out = expected, err = "" }, helpers.script(SCRIPT:format(pooled)))
    end)
  end
end)

describe("everything that is exported #needs_own_executor", function()
  it("from Lua is in the reference and the type definitions", function()
    local reference, types = helpers.read "docs/reference.md", helpers.read "lua/types/tidepool.lua"
    local pool <close> = tidepool.new()
    for owner, object in pairs {
      ["tidepool."] = tidepool,
      ["pool:"] = pool,
      ["future:"] = pool:submit(type, 1),
      ["channel:"] = tidepool.channel(),
      ["store:"] = tidepool.store(),
      ["actor:"] = pool:actor(table.pack),
      ["inbox:"] = tidepool.inbox(),
    } do
      for name in pairs(object == tidepool and object or debug.getmetatable(object).__index) do
        assert(reference:find("\n### `" .. owner .. name, 1, true), owner .. name)
        assert(types:find(owner .. name, 1, true), owner .. name)
      end
    end
  end)

  it("from C is in its reference, which `make c-reference` writes from the header", function()
    local page = helpers.read "docs/c-reference.md"
    assert.equal(helpers.shell(helpers.host .. " spec/c_reference.lua").out, page)
    for name in helpers.read("src/tidepool.h"):gmatch "\nTIDEPOOL_API[^(]-([%w_]+)%(" do
      helpers.contains(page, "\n### `" .. name .. "`\n")
    end
  end)

  it("from the libraries is in the header, and nothing else is #plain", function()
    local declared = {}
    for name in helpers.read("src/tidepool.h"):gmatch "\nTIDEPOOL_API[^(]-([%w_]+)%(" do
      declared[name] = true
    end
    local function symbols(arguments)
      local found = {}
      for name in helpers.shell("nm -g --defined-only " .. arguments).out:gmatch "%x+ %a (%S+)" do
        found[name] = name ~= "_init" and name ~= "_fini" or nil -- musl's start files add those
      end
      return found
    end
    assert.same(declared, symbols("-D " .. helpers.build .. "/lib/libtidepool.so"))
    assert.same(declared, symbols(helpers.build .. "/lib/libtidepool.a"))
    assert.same({ luaopen_tidepool = true }, symbols("-D " .. helpers.build .. "/lua/tidepool.so"))
  end)
end)
