local helpers = require "spec.helpers"
local tidepool = require "tidepool"

-- Byte by byte, as the reference describes it. Gives the records, and the line on which each begins.
local function read_plainly(text)
  local records, starts, record, line, state = {}, { 1 }, "", 1, "may open"
  for byte in text:gmatch "." do
    line = line + (byte == "\n" and 1 or 0)
    if byte == "\n" and state ~= "quoted" then
      records[#records + 1], starts[#starts + 1], record, state =
        record:gsub("\r$", ""), line, "", "may open"
    else
      record = record .. byte
      if byte == '"' then
        state = ({ quoted = "may open", ["may open"] = "quoted" })[state] or state
      elseif state ~= "quoted" then
        state = byte:find "[,;\t|]" and "may open" or "plain"
      end
    end
  end
  records[#records + 1] = record ~= "" and state ~= "quoted" and record or nil
  return records, starts, state == "quoted"
end

local function append(list, item) list[#list + 1] = item end

local function join(list, more) table.move(more, 1, #more, #list + 1, list) end

describe("tidepool.lines with csv = true", function()
  it("agrees with a plain reader, from a file or a pipe, in every kind of loop", function()
    local folder <close> = helpers.folder()
    local pool <close> = tidepool.new { max_workers = 2 }
    local PIECES =
      { '"', '"', '""', ",", ",", ";", "\t", "|", "\n", "\n", "\r\n", "a", "é", ',"x\ny"' }
    for seed = 1, 150 do
      math.randomseed(seed)
      local pieces = { "head\n" }
      for place = 2, seed % 50 == 0 and 150000 or math.random(60) do
        pieces[place] = PIECES[math.random(#PIECES)]
      end
      local path = helpers.write(folder "a.csv", table.concat(pieces))
      local records, starts, is_open = read_plainly(table.concat(pieces))
      local function lines(is_piped)
        return (tidepool.lines(is_piped and io.popen("cat " .. path) or path, { csv = true }))
      end
      for _, read in ipairs {
        function() return pool:reduce({}, append, join, lines()) end,
        function() return pool:reduce({}, append, join, lines(true)) end,
        function() return pool:with({ batch = true }):map(tostring, lines(seed % 2 == 0)) end,
      } do
        local ok, found = pcall(read)
        assert.equal(is_open, not ok, seed)
        if ok then assert.same(records, found) end
        if not ok then
          assert.matches("line " .. starts[#starts] .. " .*never closed", tostring(found))
        end
      end
    end
  end)

  it("reads a file as a spreadsheet saves it, and names a record's first line", function()
    local folder <close> = helpers.folder()
    local pool <close> = tidepool.new()
    local text =
      '\xEF\xBB\xBF"city\r\nname";sales\r\n"Oslo ""N""\n3;4";3\r\n5" disk;4\r\n"Bergen\n";x\r\n'
    local path, options = helpers.write(folder "é t.csv", text), { csv = true, skip = 1 }
    assert.same(
      { '"Oslo ""N""\n3;4";3', '5" disk;4', '"Bergen\n";x' },
      pool:map(tostring, tidepool.lines(path, options))
    )
    local function sales(record) return record:match "[^;]*$" + 0 end
    local function add(sum, record) return sum + sales(record) end
    helpers.refuses("(line 6 of", pool.map, pool, sales, tidepool.lines(path, options))
    helpers.refuses(
      "(line 6 of",
      pool.reduce,
      pool,
      0,
      add,
      math.max,
      tidepool.lines(path, options)
    )
  end)
end)
