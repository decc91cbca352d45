# Tests, benchmarks and linters. docs/testing.md describes them.

BUSTED ?= $(shell command -v busted)
TEST_COMPILE = $(CC) $(PROJECT_FLAGS) -Ispec $(CPPFLAGS) $(CFLAGS) $(FLAGS_$(VARIANT)) -pthread

$(BUILD)/spec/probe.so: spec/fixtures/probe.c | $(AFTER_DEPS)
	@mkdir -p $(@D)
	$(TEST_COMPILE) -fPIC -shared $< -o $@
