-- In two files, so that they can run side by side.
require("spec.c.programs").describe("faults", 2, 2)
