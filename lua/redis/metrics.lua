-- Queues' statistics in Prometheus's text format.

local METRICS = {
  { "workers", "workers", "gauge", "Programs that serve the queue." },
  { "queued", "queued", "gauge", "Jobs that wait for a worker, their key or the rate." },
  { "scheduled", "scheduled", "gauge", "Jobs that wait for their time or their inputs." },
  { "active", "active", "gauge", "Jobs that workers have taken." },
  { "oldest", "oldest_seconds", "gauge", "The longest that a queued job has waited so far." },
  { "completed", "completed_total", "counter", "Jobs that have succeeded." },
  { "failed", "failed_total", "counter", "Jobs that have failed for good." },
  { "cancelled", "cancelled_total", "counter", "Jobs that were cancelled." },
}

---A byte that is not UTF-8 is written as the Latin-1 character of that number.
---@param text string
---@return string
local function label_value(text)
  if not utf8.len(text) then
    text = text:gsub("[\128-\255]", function(byte) return utf8.char(byte:byte()) end)
  end
  return (text:gsub('[\\"\n]', { ["\\"] = "\\\\", ['"'] = '\\"', ["\n"] = "\\n" }))
end

---A queue whose server is away is left out, so that the others can still be read.
---@param clients tidepool.redis.Client[]
---@return string
return function(clients)
  local labels, stats_of, lines = {}, {}, {}
  for _, client in ipairs(clients) do
    local label = ('{queue="%s",server="%s"}'):format(
      label_value(client.name),
      label_value(client.server.address.shown)
    )
    local ok, stats = pcall(client.stats, client)
    if ok and not stats_of[label] then
      labels[#labels + 1], stats_of[label] = label, stats
    end
  end
  table.sort(labels)
  for _, metric in ipairs(#labels > 0 and METRICS or {}) do
    local name = "tidepool_queue_" .. metric[2]
    lines[#lines + 1] = ("# HELP %s %s\n# TYPE %s %s\n"):format(name, metric[4], name, metric[3])
    for _, label in ipairs(labels) do
      local value = tostring(stats_of[label][metric[1]]):gsub(",", ".")
      lines[#lines + 1] = ("%s%s %s\n"):format(name, label, value)
    end
  end
  return table.concat(lines)
end
