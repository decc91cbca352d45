local programs = require "spec.c.programs"

for name in ("functions misuse embedding values handles processes parts"):gmatch "%S+" do
  programs.describe(name)
end
