# Tests, benchmarks and linters. docs/testing.md describes them.

BUSTED ?= $(shell command -v busted)
TEST_COMPILE = $(CC) $(PROJECT_FLAGS) -Ispec $(CPPFLAGS) $(CFLAGS) $(FLAGS_$(VARIANT)) -pthread

$(BUILD)/spec/probe.so: spec/fixtures/probe.c | $(AFTER_DEPS)
	@mkdir -p $(@D)
	$(TEST_COMPILE) -fPIC -shared $< -o $@

.PHONY: bench
PEER_FLAGS = $(patsubst -I%,-isystem %,$(shell pkg-config --cflags glib-2.0 libuv))

$(BUILD)/spec/bench/native: spec/bench/native.c $(STATIC)
	@mkdir -p $(@D)
	$(TEST_COMPILE) $(PEER_FLAGS) $^ $(LUA_LIBS) $(shell pkg-config --libs glib-2.0 libuv) -o $@

$(BUILD)/spec/bench/tbb: spec/bench/tbb.cpp | $(AFTER_DEPS)
	@mkdir -p $(@D)
	$(CXX) $(CFLAGS) $< -ltbb -o $@

bench: $(HOST) $(BUILD)/spec/bench/native $(BUILD)/spec/bench/tbb
	@UV_THREADPOOL_SIZE=2 LUA_PATH='spec/bench/?.lua;;' $(LUA) spec/bench/run.lua '$(ONLY)' $(BUILD) $(LUA)
