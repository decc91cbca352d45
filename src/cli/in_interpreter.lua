-- The tidepool command of a rock. Its code is in the module, which lies in the same tree.
local version = _VERSION:match "%d+%.%d+"
local tree = (arg[0]:match "(.*)/" or ".") .. "/.."
local places = ("%s/lib/lua/%s/?.so;%s/lib64/lua/%s/?.so;"):format(tree, version, tree, version)
local module = assert(package.searchpath("tidepool", places .. package.cpath))
assert(package.loadlib(module, "tidepool_run_command"))(table.unpack(arg, 0))
