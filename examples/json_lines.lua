-- Totals each order in a file of JSON lines, in order, and reports the bad records.
--   tidepool examples/json_lines.lua examples/orders.jsonl
local json = require "cjson"
local tidepool = require "tidepool"

---@param line string
---@return string?, string?
local function total(line)
  if not line:find "%S" then return end
  local order = json.decode(line)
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
local in_batches = pool:with { batch = true, progress = true }
for _, ok, result in in_batches:imap(total, tidepool.lines(arg[1])) do
  if not ok then
    io.stderr:write(result.message, "\n")
  elseif result then
    has_orders = true
    print(result)
  end
end
if not has_orders then
  io.stderr:write(arg[1], " has no good order\n")
  os.exit(1)
end
