-- Writes docs/c-reference.md from the header. `make c-reference` runs it, and a spec compares.
local header <close> = assert(io.open "src/tidepool.h")

---@param comment string
---@return string
local function prose(comment)
  local text = comment:match "^/%* (.-)%s*%*/$":gsub("\n %* ?", "\n")
  local is_code = { "^%*%l", "^TIDEPOOL_", "^%l[%w]*_[%w_]+$" }
  return (
    text:gsub("`?%*?[%w_]+[^`%s]*`?", function(word)
      local name, rest = word:match "^(%*?[%w_]+)([^`]*)$"
      for _, pattern in ipairs(is_code) do
        if name and name:find(pattern) then return "`" .. name .. "`" .. rest end
      end
      return word
    end)
  )
end

---@param code string
---@return string
local function block(code) return "```c declaration\n" .. code:gsub("TIDEPOOL_API ", "") .. "\n```" end

---@param declaration string
---@return string
local function entry(declaration)
  local comment, code = declaration:match "^(/%*.-%*/)\n(.*)$"
  code = code or declaration
  local name = code:match "^TIDEPOOL_API[^(]-([%w_]+)%(" or code:match "} ([%w_]+);$"
  if code:find "^TIDEPOOL_API" then code = code:gsub("\n +", "\n    ") end
  return ("### `%s`\n\n%s%s"):format(name, block(code), comment and "\n\n" .. prose(comment) or "")
end

local text = header:read "a"
local parts = {
  "# C reference",
  "This page is made from [tidepool.h](../src/tidepool.h). [Embedding](embedding.md) has examples.",
  prose((text:match "^/%*.-%*/":gsub("^/%*.-\n %*\n %*", "/*"))),
  block(
    (
      text
        :match "\n(#define TIDEPOOL_VERSION.-)\n\n/%* %-%-"
        :gsub("#define TIDEPOOL_API[^\n]*\n", "")
    )
  ),
}
-- A blank line ends a declaration unless it is inside a struct.
local body = text:match "\n(/%* %-%-%-%- .*\n\n)#ifdef __cplusplus":gsub("\n\n    ", "\n\0\n    ")
for paragraph in body:gmatch "(.-)\n\n" do
  local title = paragraph:match "^/%* %-%-%-%- (.-) %-%-%-%- %*/$"
  local is_remark = paragraph:match "^/%*.-%*/" == paragraph
  parts[#parts + 1] = title and "## " .. title
    or is_remark and prose(paragraph)
    or entry((paragraph:gsub("\0", "")))
end
io.write(table.concat(parts, "\n\n"), "\n")
