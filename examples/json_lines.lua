-- Totals each order in a file of JSON lines, in order, and reports the bad records.
--   tidepool examples/json_lines.lua examples/orders.jsonl
local json = require "cjson"
local tidepool = require "tidepool"

---@param line string
---@return string?, string?
local function total(line)
  if not line:find "%S" then return end
  local order = json.decode((line:gsub("^\xEF\xBB\xBF", "")))
  if not (order.price and order.quantity) then return nil, "no price or quantity" end
  return ("%s\t%.2f"):format(order.customer, order.price * order.quantity)
end

local pool <close> = tidepool.new()
for number, ok, result in pool:with({ progress = true }):imap(total, io.lines(arg[1])) do
  if not ok then
    io.stderr:write(("line %d: %s\n"):format(number, result))
  elseif result then
    print(result)
  end
end
