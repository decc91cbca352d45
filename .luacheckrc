std = "lua54"
max_code_line_length = 100
max_string_line_length = false
max_comment_line_length = false

-- A <close> variable is used by being closed.
ignore = { "211/_" }

files["lua/types"] = { unused_args = false, ignore = { "241" } }
files["spec"] = { std = "+busted", max_code_line_length = 125 } -- they quote programs
