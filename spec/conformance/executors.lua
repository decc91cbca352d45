-- Runs a spec on each of the four executors. A spec names the row of the manual's table that it needs.
-- Where that says "no", the same spec must end in a refusal.
local assert = require "luassert"
local busted = require "busted"
local helpers = require "spec.helpers"
local tidepool = require "tidepool"

local NAMES = { "threads", "processes", "inline", "queue" }

local abilities = {}
local section = helpers.read("docs/reference.md"):match "\n## Where tasks run\n(.-)\n## "
for line in section:gmatch "[^\n]+" do
  local row = { line:match "^| (.-) | (%a+) | (%a+) | (%a+) | (%a+) |$" }
  if row[2] and row[2] ~= "threads" then abilities[row[1]] = { table.unpack(row, 2) } end
end

local function pools_with(isolation)
  return function()
    return function(options)
      options = options or {}
      options.isolation, options.max_workers = isolation, 2
      return tidepool.new(options)
    end
  end
end

local STARTERS = {
  threads = pools_with "state",
  processes = pools_with "process",
  inline = pools_with "none",
  queue = function()
    local site = require "spec.queues.site"()
    site:serve "--max-workers 2"
    return function(options) return site:connect(options) end, site
  end,
}

local function check_refusal(body, ...)
  local ok, err = pcall(body, ...)
  assert(not ok, "the manual says that this cannot work")
  if type(err) == "table" and err.kind == "transfer" then return end
  assert.matches(" cannot work .+: .+%. Use .+ instead", tostring(err))
end

local executors = { abilities = abilities }

-- `define` gets a function like `it`. Its body gets an open pool or queue, and a way to open others.
function executors.describe(subject, define)
  for column, name in ipairs(NAMES) do
    busted.describe(("%s, on %s, #needs_own_executor"):format(subject, name), function()
      local open, site
      busted.lazy_setup(function()
        open, site = STARTERS[name]()
      end)
      busted.lazy_teardown(function() local _ <close> = site end)
      define(function(title, body, extra)
        local needs = extra and extra.needs
        local ability = not needs and "yes" or assert(abilities[needs], needs)[column]
        busted.it(title, function()
          local pool <close> = open()
          if ability == "no" then return check_refusal(body, pool, open) end
          (ability == "ignored" and extra.if_ignored or body)(pool, open, name)
        end)
      end)
    end)
  end
end

return executors
