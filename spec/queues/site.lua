local helpers = require "spec.helpers"
local jobs = require "jobs"
local programs = require "programs"
local redis = require "tidepool.redis"

local Site = {}
Site.__index = Site

function Site.command(_, words)
  return "env " .. helpers.with_fixtures .. helpers.host .. " " .. words
end

function Site:serve(flags)
  local words = ("serve %s --allow jobs %s"):format(self.server.url, flags or "")
  table.insert(self.owned, programs.start(self:command(words)))
  return self.owned[#self.owned]
end

function Site:connect(options)
  table.insert(self.owned, redis.connect(self.server.url, options))
  return self.owned[#self.owned]
end

-- For `jobs.hold`, which stays until the gate opens.
function Site:gate(name)
  local path = self.server.folder .. "/" .. (name or "gate")
  local gate = { path = path }
  function gate.runs() return jobs.runs(path) end
  function gate.open() jobs.mark(path .. ".open") end
  function gate.await_runs(count)
    helpers.eventually(function() return gate.runs() >= count end)
  end
  function gate.await_exits(count)
    helpers.eventually(function() return jobs.runs(path .. ".left") >= count end)
  end
  return gate
end

function Site:__close()
  for _, thing in ipairs(self.owned) do
    local _ <close> = thing
  end
  local _ <close> = self.server
end

-- A server, its default queue, and whatever a spec starts beside them.
return function(flags)
  local server = programs.redis("--appendonly yes --appendfsync no " .. (flags or ""))
  local site = setmetatable({ server = server, owned = {} }, Site)
  return site, site:connect(), server
end
