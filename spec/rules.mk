# Tests, benchmarks and linters. docs/testing.md describes them.

.PHONY: specs test sanitize coverage fuzz soak benchmarks bench layers lint released ports c-reference

BUSTED ?= $(shell command -v busted)
TEST_COMPILE = $(CC) $(PROJECT_FLAGS) -Ispec $(CPPFLAGS) $(CFLAGS) $(FLAGS_$(VARIANT)) -pthread
TEST_LIBS = $(LDFLAGS) $(LUA_LIBS) $(SYSTEM_LIBS)
TEST_HEADERS := $(wildcard spec/c/*.h)

C_TESTS := $(addprefix $(BUILD)/spec/c/,functions misuse embedding values handles sharing processes \
	schedules faults parts)
C_EXAMPLES := $(patsubst %.c,$(BUILD)/%,$(wildcard examples/*.c))
MUTANTS := $(patsubst spec/c/mutants/%.sed,$(BUILD)/spec/mutants/%,$(wildcard spec/c/mutants/*.sed))

WRAP_schedules := lock_acquire lock_release thread_wake thread_park platform_wake
WRAP_faults := malloc calloc aligned_alloc strdup realloc free pthread_create \
	platform_map platform_remap platform_unmap arena_allocate thread_park

$(BUILD)/spec/%.so: spec/fixtures/%.c $(FLAGS_FILE) | $(AFTER_DEPS)
	$(call say,CC,$<)
	$(TEST_COMPILE) -fPIC -shared $< -o $@

$(BUILD)/spec/c/%: spec/c/%.c $(TEST_HEADERS) $(OBJECTS)
	$(call say,CC,$<)
	$(TEST_COMPILE) $< $(OBJECTS) $(foreach name,$(WRAP_$*),-Wl,--wrap=$(name)) $(TEST_LIBS) -o $@

$(BUILD)/examples/%: examples/%.c $(STATIC)
	$(call say,CC,$<)
	$(TEST_COMPILE) $^ $(TEST_LIBS) -o $@

# The schedule test, on a copy of the pool with a fault put in.
$(BUILD)/spec/mutants/%: spec/c/mutants/%.sed spec/c/schedules.c $(TEST_HEADERS) $(OBJECTS)
	$(call say,MUTANT,$*)
	@rm -rf $@.src && mkdir -p $@.src && cp -r src/pool $@.src && sed -i -f $< $@.src/pool/*
	$(TEST_COMPILE) -O0 -iquote $@.src spec/c/schedules.c $@.src/pool/*.c \
	  $(filter-out $(BUILD)/obj/src/pool/%,$(OBJECTS)) \
	  $(foreach name,$(WRAP_schedules),-Wl,--wrap=$(name)) $(TEST_LIBS) -o $@

$(BUILD)/examples/%.so: examples/modules/%.c $(FLAGS_FILE) | $(AFTER_DEPS)
	$(call say,CC,$<)
	$(TEST_COMPILE) -fPIC -shared $< -o $@

TEST_MODULES := spec/probe.so spec/native.so examples/fragile.so

specs: all $(TEST_MODULES:%=$(BUILD)/%) $(C_TESTS) $(C_EXAMPLES) $(if $(VARIANT),,$(MUTANTS))

# The sanitizers guess the size of a module's thread-local storage, and crash when they are wrong.
NO_TLS_GUESS := intercept_tls_get_addr=0

# A variant's command stands in for lua5.4, which cannot load a sanitized module.
test: specs
	[ -f "$(BUSTED)" ] || { echo 'busted is not installed: run `make deps test`' >&2; exit 1; }
ifeq ($(VARIANT),)
	TIDEPOOL_BUILD=$(BUILD) TIDEPOOL_LUA=$(LUA) TIDEPOOL_LUA_PC=$(LUA_PC) \
	  $(HOST) examples/parallel_busted.lua --busted='$(LUA) $(BUSTED)' $(BUSTED_FLAGS)
else
	$(MAKE) VARIANT= BUILD=build all $(TEST_MODULES:%=build/%)
	TSAN_OPTIONS=atexit_sleep_ms=0:$(NO_TLS_GUESS) ASAN_OPTIONS=$(NO_TLS_GUESS) TIDEPOOL_BUILD=$(BUILD) \
	  build/bin/tidepool examples/parallel_busted.lua --busted='$(HOST) $(BUSTED)' --exclude-tags=plain $(BUSTED_FLAGS)
endif

released: specs
	for list in spec/released/*.txt; do \
	  CC='$(CC)' FLAGS='-std=c11 -D_XOPEN_SOURCE=700 -pthread $(LUA_CFLAGS)' LIBS='$(TEST_LIBS)' \
	  BUSTED='$(LUA) $(BUSTED)' BUSTED_FLAGS='$(BUSTED_FLAGS)' sh spec/released.sh $$(basename $$list .txt) || exit; done

PORTS ?= posix lua-5.4.6 lua-5.4.8 lua-5.5 glibc-2.28 musl aarch64 armv7 redis-i386

ports: | $(AFTER_DEPS)
	failed=; for port in $(PORTS); do echo "== $$port"; bash spec/ports/run.sh $$port || failed="$$failed $$port"; done; \
	  [ -z "$$failed" ] || { echo "failed:$$failed" >&2; exit 1; }

c-reference:
	$(LUA) spec/c_reference.lua > docs/c-reference.md

sanitize:
	for variant in asan reference tsan; do $(MAKE) VARIANT=$$variant test || exit; done

coverage:
	rm -rf build/coverage
	$(MAKE) VARIANT=coverage test
	gcovr --filter src/ --gcov-ignore-parse-errors --fail-under-line 90 build/coverage/obj

FUZZ_SECONDS ?= 30
FUZZERS := $(patsubst spec/c/fuzz_%.c,build/fuzz/%,$(wildcard spec/c/fuzz_*.c))

build/fuzz/%: spec/c/fuzz_%.c $(TEST_HEADERS) $(OBJECTS)
	@mkdir -p $@.corpus
	$(TEST_COMPILE) -fsanitize=fuzzer $< $(OBJECTS) $(TEST_LIBS) -o $@

build/fuzz/queue: spec/c/fuzz_queue.c src/redis/values.c src/os/text.c $(TEST_HEADERS)
	@mkdir -p $@.corpus
	$(TEST_COMPILE) $(REDIS_FLAGS) -fsanitize=fuzzer $(filter %.c,$^) $(REDIS_LIBS) $(TEST_LIBS) -o $@

fuzz: | $(AFTER_DEPS)
	$(MAKE) VARIANT=fuzz CC=clang CFLAGS='-O1 -g' $(FUZZERS)
	for fuzzer in $(FUZZERS); do LUA_PATH='spec/fixtures/?.lua' $$fuzzer -max_total_time=$(FUZZ_SECONDS) \
	  $$(case $$fuzzer in */arena | */values) echo -len_control=0; esac) \
	  -max_len=1500 -verbosity=0 -print_final_stats=1 -artifact_prefix=$$fuzzer- \
	  $$fuzzer.corpus || exit; done

SOAK_TASKS ?= 10000000

soak: $(HOST) $(REDIS_MODULE) $(BUILD)/spec/probe.so $(BUILD)/spec/native.so
	$(HOST) spec/soak/threads.lua $(SOAK_TASKS)
	LUA_CPATH='$(BUILD)/spec/?.so;;' $(HOST) spec/soak/processes.lua $$(($(SOAK_TASKS) / 10))
	$$(unshare -rn true 2>/dev/null && echo unshare -rn env OWN_NETWORK=1) \
	  env LUA_PATH='spec/fixtures/?.lua;spec/soak/?.lua;;' $(HOST) spec/soak/queue.lua $$(($(SOAK_TASKS) / 100))
	LUA_PATH='spec/fixtures/?.lua;;' $(HOST) spec/soak/deployments.lua $$((3 + $(SOAK_TASKS) / 1000000))
	LUA_PATH='spec/fixtures/?.lua;;' $(HOST) spec/soak/history.lua

PEER_FLAGS = $(patsubst -I%,-isystem %,$(shell pkg-config --cflags glib-2.0 libuv))

$(BUILD)/spec/bench/native: spec/bench/native.c $(STATIC)
	$(call say,CC,$<)
	$(TEST_COMPILE) $(PEER_FLAGS) $^ $(TEST_LIBS) $(shell pkg-config --libs glib-2.0 libuv) -o $@

$(BUILD)/spec/bench/echo: spec/bench/echo.c $(FLAGS_FILE)
	$(call say,CC,$<)
	$(TEST_COMPILE) $< -o $@

$(BUILD)/spec/bench/tbb: spec/bench/tbb.cpp | $(AFTER_DEPS)
	$(call say,CXX,$<)
	$(CXX) $(CFLAGS) $< -ltbb -o $@

$(BUILD)/spec/bench/timed_lock: spec/bench/timed_lock.c $(HOST_OBJECTS) $(OBJECTS)
	$(call say,CC,$<)
	$(TEST_COMPILE) $^ -Wl,--wrap=lock_acquire,--wrap=lock_release,--wrap=lock_release_inner \
	  $(SECCOMP_LIBS) $(TEST_LIBS) -o $@

$(BUILD)/spec/bench/counted_locks: spec/bench/counted_locks.c $(HOST_OBJECTS) $(OBJECTS)
	$(call say,CC,$<)
	$(TEST_COMPILE) $^ -Wl,--wrap=global_lock $(SECCOMP_LIBS) $(TEST_LIBS) -o $@

benchmarks: $(HOST) $(REDIS_MODULE) $(addprefix $(BUILD)/spec/bench/,native echo tbb timed_lock counted_locks)

build/against/%:
	mkdir -p $@ && git archive $* | tar -x -C $@
	$(MAKE) -C $@ benchmarks

build/bullmq:
	npm install --silent --prefix $@ bullmq@6 ioredis

bench: benchmarks $(AGAINST:%=build/against/%) $(if $(shell command -v npm),build/bullmq)
	@NODE_PATH=build/bullmq/node_modules UV_THREADPOOL_SIZE=2 LUA_PATH='spec/bench/?.lua;;' $(LUA) spec/bench/run.lua "$$ONLY" $(BUILD) $(LUA) \
	  $(AGAINST:%=build/against/%)

C_FILES := $(wildcard src/*.h src/*/*.[ch] spec/*/*.[ch] spec/*/*.cpp examples/*.c examples/*/*.c)
LUA_LANGUAGE_SERVER ?= lua-language-server

build/tidy/%.c: %.c $(filter %.h,$(C_FILES)) .clang-tidy | $(AFTER_DEPS)
	$(call say,TIDY,$<)
	clang-tidy --quiet $< -- $(PROJECT_FLAGS) -Ispec $(PEER_FLAGS) $(REDIS_FLAGS)
	touch $@

layers: $(OBJECTS) $(HOST_OBJECTS)
	$(LUA) spec/layers.lua $(filter-out %/built_ins.o,$^)

lint: layers $(addprefix build/tidy/,$(filter %.c,$(C_FILES)))
	clang-tidy --quiet $(filter %.cpp,$(C_FILES)) -- -std=c++17
	clang-format --dry-run --Werror $(C_FILES)
	luacheck --quiet lua src spec examples .busted .luacheckrc *.rockspec
	$(LUA_LANGUAGE_SERVER) --check=lua --checklevel=Warning --logpath=build/luals --metapath=build/luals/meta
