-- `make amalgamation`: joins the C files that it is given, and their headers, into one on stdout.
-- A name that was private to a file gets that file's name in front, if another file has it too. All
-- the other names but those of tidepool.h become static.

local START = [[
/* All of tidepool, as `make amalgamation` writes it. Compile it as C11 with the headers of your own
 * Lua, and link it with that and with -pthread -lm (before glibc 2.34, also -ldl).
 * -DTIDEPOOL_COMMAND adds a `main`: that program is the tidepool command, which worker processes run. */
#ifdef __linux__
#undef _GNU_SOURCE
#define _GNU_SOURCE
#undef _FILE_OFFSET_BITS
#define _FILE_OFFSET_BITS 64
#elif !defined(TIDEPOOL_POSIX)
#define TIDEPOOL_POSIX
#endif
#pragma GCC diagnostic ignored "-Wmissing-field-initializers"
#pragma GCC diagnostic ignored "-Wunused-function" /* the command's, in headers that it shares */
#define TIDEPOOL_LOCAL static __attribute__((unused))
#include "tidepool.h"
]]

---The condition under which a file is compiled, by a pattern for its path.
local CONDITIONS = {
  ["_linux%.c$"] = "#ifndef TIDEPOOL_POSIX",
  ["_posix%.c$"] = "#ifdef TIDEPOOL_POSIX",
  ["^src/cli/"] = "#ifdef TIDEPOOL_COMMAND",
  ["^src/process/child_"] = "#ifdef TIDEPOOL_COMMAND",
}

---@param words string
---@return table<string, true>
local function set_of(words)
  local set = {}
  for word in words:gmatch "%S+" do
    set[word] = true
  end
  return set
end

local HAS_TAG, ENDS_NAME = set_of "struct union enum", set_of "( = ; , ["
local OPENS, CLOSES = set_of "( [ {", set_of ") ] }"
local NAMES_A_MEMBER_LAST = set_of "CONTAINER_OF offsetof"

---@class Token
---@field text string
---@field before string the space and the comments that lead up to it
---@field is_directive boolean it is on a line of the preprocessor's
---@field opener? Token the bracket that it is inside
---@field place integer

---@param source string
---@param at integer
---@return integer next where the space and the comments from there end
local function skip_space(source, at)
  local next = source:match("^%s+()", at)
    or source:match("^/%*.-%*/()", at)
    or source:match("^//[^\n]*()", at)
    or source:match("^\\\n()", at)
  return next and skip_space(source, next) or at
end

---@param source string
---@param at integer
---@return integer next
local function skip_token(source, at)
  local quote = source:match("^['\"]", at)
  if not quote then
    return source:match("^[%w_]+()", at)
      or source:match("^<[%w_/]+%.h>()", at)
      or source:match("^%->()", at)
      or at + 1
  end
  repeat
    at = source:find("[\\" .. quote .. "]", at + 1) --[[@as integer]]
    local is_escape = source:byte(at) == 92
    at = at + (is_escape and 1 or 0)
  until not is_escape
  return at + 1
end

---@param source string
---@return Token[] tokens the last has no text
local function tokenize(source)
  local tokens, at, is_directive, opener = {}, 1, false, nil
  repeat
    local first = skip_space(source, at)
    local before, next = source:sub(at, first - 1), skip_token(source, first)
    local text = source:sub(first, next - 1)
    if at == 1 or before:gsub("\\\n", ""):gsub("/%*.-%*/", ""):find "\n" then
      is_directive = text == "#"
    end
    if CLOSES[text] then opener = opener.opener end
    local token = {
      text = text,
      before = before,
      is_directive = is_directive,
      opener = opener,
      place = #tokens + 1,
    }
    tokens[token.place], opener, at = token, OPENS[text] and token or opener, next
  until text == ""
  return tokens
end

---@param tokens Token[]
---@param place integer
---@return string
local function text_at(tokens, place) return tokens[place] and tokens[place].text or "" end

---@param tokens Token[]
---@param opener? Token
---@return string? keyword if the bracket opens the body of a struct, a union or an enum
local function body_kind(tokens, opener)
  if not opener or opener.text ~= "{" then return end
  for place = opener.place - 1, opener.place - 2, -1 do
    if HAS_TAG[text_at(tokens, place)] then return text_at(tokens, place) end
    if not text_at(tokens, place):find "^[%a_]" then break end
  end
end

---Iterates over the declarations at file scope, each as its first and last place.
---@param tokens Token[]
---@return fun(): integer?, integer?
local function each_declaration(tokens)
  local last = 0
  return function()
    local first, is_function
    for place = last + 1, #tokens do
      local token = tokens[place]
      if not token.is_directive and not token.opener then
        first = first or place
        is_function = is_function or token.text == "{" and text_at(tokens, place - 1) == ")"
        local is_macro = token.text == ")"
          and tokens[first].text:find "^%u"
          and text_at(tokens, first + 1) == "("
        if token.text == ";" or token.text == "}" and is_function or is_macro then
          last = place
          return first, last
        end
      end
    end
  end
end

---@param tokens Token[]
---@param first integer
---@param last integer
---@return string[] names of the variables or the function that are declared there
local function declared_names(tokens, first, last)
  local names, is_value = {}, false
  for place = first, last do
    local token, before = tokens[place], text_at(tokens, place - 1)
    local is_outside = not token.opener and not token.is_directive
    is_value = is_outside and token.text == "="
      or is_value and not (is_outside and token.text == ",")
    local is_pointer = before == "*"
      and text_at(tokens, place - 2) == "("
      and not tokens[place - 2].opener
      and tokens[last].text == ";"
    local is_name = is_outside
      and ENDS_NAME[text_at(tokens, place + 1)]
      and not HAS_TAG[before]
      and not (text_at(tokens, place + 1) == "(" and text_at(tokens, place + 2) == "*")
    if (is_name or is_pointer) and token.text:find "^%a" and not is_value then
      names[#names + 1] = token.text
    end
  end
  return names
end

---Makes static what other files could see, and gives the names that they could not.
---@param tokens Token[]
---@param is_header boolean
---@return table<string, true> names with "tag " before a tag
local function hide_declarations(tokens, is_header)
  local private = {}
  for first, last in each_declaration(tokens) do
    local names, start, is_static = declared_names(tokens, first, last), tokens[first], false
    for place = first, last do
      local token, before = tokens[place], text_at(tokens, place - 1)
      if tokens[last].text == "}" and token.text == "{" then break end -- a function's body
      is_static = is_static or token.text == "static" and not token.opener
      if HAS_TAG[before] and text_at(tokens, place + 1) == "{" then
        private["tag " .. token.text] = true
      end
      if body_kind(tokens, token.opener) == "enum" and (before == "{" or before == ",") then
        private[token.text] = true
      end
    end
    local is_definition = tokens[last].text == "}"
      or start.text ~= "extern"
        and (text_at(tokens, last - 1) ~= ")" or text_at(tokens, first + 1) == "(")
    if is_static or start.text == "typedef" then
      for _, name in ipairs(names) do
        private[name] = true
      end
    elseif #names > 0 and tokens[last].text ~= ")" and (is_header or is_definition) then
      local is_public = names[1]:find "tidepool" or names[1] == "main"
      start.text = is_public and start.text
        or start.text == "extern" and "TIDEPOOL_LOCAL"
        or "TIDEPOOL_LOCAL " .. start.text
    end
  end
  return private
end

---@param tokens Token[]
---@param token Token
---@return boolean
local function is_member(tokens, token)
  local before, opener = text_at(tokens, token.place - 1), token.opener
  if before == "." or before == "->" then return true end
  if opener and opener.text == "(" and before == "," then
    return NAMES_A_MEMBER_LAST[text_at(tokens, opener.place - 1)] == true
  end
  local kind = body_kind(tokens, opener and opener.text == "(" and opener.opener or opener)
  return kind ~= nil
    and kind ~= "enum"
    and ENDS_NAME[text_at(tokens, token.place + 1):gsub("%)", ";")] == true
end

---@class Source
---@field path string
---@field text string
---@field tokens Token[]
---@field tags table<string, true> those that its headers mention, and for a header its own

---@type Source[], Source[], table<string, Source>, table<string, integer>
local headers, parts, header_named, files_with = {}, {}, {}, {}

---Adds the file to `list`, after the headers that it needs.
---@param path string
---@param list Source[]
---@return Source
local function read_source(path, list)
  local file <close> = assert(io.open(path))
  local text = file:read("a"):gsub("#pragma once\n", ""):gsub("#define _GNU_SOURCE[^\n]*\n", "")
  local tags, words = {}, {}
  text = text:gsub('#include "(.-)"[^\n]*\n', function(name)
    header_named[name] = header_named[name]
      or read_source("src/" .. name, name == "tidepool.h" and {} or headers)
    for tag in pairs(header_named[name].tags) do
      tags[tag] = true
    end
    return ""
  end)
  local source = { path = path, text = text, tokens = tokenize(text), tags = tags }
  for place, token in ipairs(source.tokens) do
    if list ~= parts and HAS_TAG[text_at(source.tokens, place - 1)] then tags[token.text] = true end
    files_with[token.text] = (files_with[token.text] or 0) + (words[token.text] and 0 or 1)
    words[token.text] = true
  end
  list[#list + 1] = source
  return source
end

---@param source Source
---@param is_header boolean
local function write_source(source, is_header)
  local tokens, name, condition = source.tokens, source.path:match "[^/]*/[^/]*$", nil
  local private, prefix =
    hide_declarations(tokens, is_header), name:sub(1, -3):gsub("%W", "_") .. "__"
  for pattern, directive in pairs(CONDITIONS) do
    condition = source.path:find(pattern) and directive or condition
  end
  io.write(("\n/* ==== %s ==== */\n"):format(name), condition and condition .. "\n" or "")
  for place, token in ipairs(tokens) do
    local is_tag = HAS_TAG[text_at(tokens, place - 1):match "%S*$"]
    local is_private = is_tag and private["tag " .. token.text] and not source.tags[token.text]
      or not is_tag and private[token.text] and not is_header and not is_member(tokens, token)
    io.write(token.before, is_private and files_with[token.text] > 1 and prefix or "", token.text)
  end
  for macro in (is_header and "" or source.text):gmatch "\n#define ([%w_]+)" do
    io.write("#undef ", macro, "\n")
  end
  io.write(condition and "#endif\n" or "")
end

for _, path in ipairs(arg) do
  read_source(path, parts)
end
io.write(START)
for _, list in ipairs { headers, parts } do
  for _, source in ipairs(list) do
    write_source(source, list == headers)
  end
end
assert(io.flush())
