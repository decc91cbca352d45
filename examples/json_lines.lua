-- Totals each order in a file of JSON lines, in order, and reports the bad records.
--   tidepool examples/json_lines.lua examples/orders.jsonl
local json = require "cjson"
local tidepool = require "tidepool"

---@param line string
---@return string?, string?
local function total(line)
  if not line:find "%S" then return end
  if line:find "\r." then return nil, "its lines end in CR alone: save the file with LF or CRLF" end
  local order = json.decode((line:gsub("^\xEF\xBB\xBF", "")))
  if type(order) ~= "table" or not (order.price and order.quantity) then
    return nil, "no price or quantity"
  end
  local sum = order.price * order.quantity
  if sum ~= sum or math.abs(sum) == math.huge then
    return nil, "the total is not a finite number"
  end
  return ("%s\t%.2f"):format(order.customer, sum)
end

local pool <close>, has_orders = tidepool.new(), false
for number, ok, result in pool:with({ progress = true }):imap(total, io.lines(arg[1])) do
  if not ok then
    io.stderr:write(("line %d: %s\n"):format(number, result))
  elseif result then
    has_orders = true
    print(result)
  end
end
if not has_orders then
  io.stderr:write(arg[1], " has no good order\n")
  os.exit(1)
end
