local programs = require "spec.c.programs"

for name in ("functions misuse embedding values handles sharing processes parts"):gmatch "%S+" do
  programs.describe(name)
end
