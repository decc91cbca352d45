local helpers = require "spec.helpers"
local lfs = require "lfs"
local native = require "native"
local socket = require "socket"
local tidepool = require "tidepool"

describe("lfs.attributes in a task", function()
  it("gives what it gives in the script, and travels by name", function()
    local pool <close> = tidepool.single()
    local folder <close> = helpers.folder()
    lfs.link(helpers.write(folder "file", "text"), folder "link", true)
    lfs.symlinkattributes(folder "link") -- which changes the link's time of access
    for _, look in ipairs { lfs.attributes, lfs.symlinkattributes } do
      for _, path in ipairs {
        folder "link",
        folder "file",
        folder "absent",
        folder.path,
        "/dev/null",
      } do
        for _, field in ipairs { "permissions", "size", { kept = true }, false } do
          local there = { pool:submit(look, path, field):get() }
          local here = { look(path, field) }
          if type(here[1]) == "table" then there[1].access = here[1].access end
          assert.same(here, there)
        end
      end
    end
    assert.equal(lfs.attributes, pool:submit(function() return lfs.attributes end):get())
  end)

  it("never gives another thread's answer", function()
    local pool <close> = tidepool.fixed(2)
    local folder <close> = helpers.folder()
    helpers.shell(("cd %s; touch a b; chmod 600 a; chmod 755 b"):format(folder.path))
    local function count_wrong(path, wanted)
      local wrong = 0
      for _ = 1, 30000 do
        wrong = wrong + (lfs.attributes(path, "permissions") == wanted and 0 or 1)
      end
      return wrong
    end
    local futures = {
      pool:submit(count_wrong, folder "a", "rw-------"),
      pool:submit(count_wrong, folder "b", "rwxr-xr-x"),
    }
    assert.equal(0, count_wrong(folder "a", "rw-------"))
    assert.same({ 0, 0 }, tidepool.all(futures))
  end)
end)

describe("socket.dns in a task", function()
  it("answers two threads that ask at once", function()
    local pool <close> = tidepool.fixed(2)
    local function count_wrong(address)
      local wrong = 0
      for _ = 1, 500 do
        wrong = wrong + (socket.dns.toip("localhost") == address and 0 or 1)
      end
      return wrong
    end
    assert.same({ 0, 0 }, pool:map(count_wrong, { "127.0.0.1", "127.0.0.1" }))
    helpers.contains(helpers.failure(pool:submit(socket.dns.toip, {})), "string expected")
  end)
end)

if native.external_string then
  describe("an external string", function()
    it("is freed once, whether a task or init made it", function()
      for _, init in ipairs { false, function() _G.kept = native.external_string() end } do
        local pool <close> = tidepool.single { init = init or nil }
        for _ = 1, 40 do
          assert.equal(init and 1 or 0, select(2, pool:submit(native.external_string):get()))
        end
      end
    end)
  end)
end
