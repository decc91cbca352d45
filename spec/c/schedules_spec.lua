local helpers = require "spec.helpers"
local programs = require "spec.c.programs"

programs.describe "schedules"

describe("the schedule test #plain #needs_own_executor", function()
  for mutant, invariant in pairs {
    grows_eagerly = "grew_needlessly",
    trusts_idle_count = "waits_needlessly",
    leaves_the_submit_stack_open = "strands_a_submit",
    drops_a_wake_up = "sleeps_on_a_task",
  } do
    it("catches a pool that " .. mutant:gsub("_", " "), function()
      local result = programs.run(
        helpers.build .. "/spec/mutants/" .. mutant,
        "keeps_its_invariants_under_seeded_delays"
      )
      assert.equal(1, result.status)
      helpers.contains(result.err, invariant)
    end)
  end
end)
