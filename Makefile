# `make` builds the command, the Lua module and the libraries under build/, and installs nothing.
# `make help` lists the rest.

VERSION := $(shell sed -n 's/^\#define TIDEPOOL_VERSION "\(.*\)"/\1/p' src/tidepool.h)
SONAME := libtidepool.so.0

PREFIX ?= /usr/local
BINDIR ?= $(PREFIX)/bin
LIBDIR ?= $(PREFIX)/lib
INCLUDEDIR ?= $(PREFIX)/include
DATADIR ?= $(PREFIX)/share
LUA_CMODDIR ?= $(PREFIX)/lib/lua/$(shell pkg-config --modversion $(LUA_PC) | cut -d. -f1,2)

# Recursive, so that they are looked up after `make deps` has installed Lua.
LUA ?= lua5.4
LUA_PC ?= lua5.4
LUA_CFLAGS ?= $(shell pkg-config --cflags $(LUA_PC))
LUA_LIBS ?= $(shell pkg-config --libs $(LUA_PC))
# Lua runs about a tenth faster linked into the command, as it is into Debian's lua5.4.
LUA_ARCHIVE ?= $(wildcard $(shell pkg-config --silence-errors --variable=libdir $(LUA_PC))/lib$(LUA_PC).a)
WHOLE_LUA = -Wl,-E,--whole-archive $(LUA_ARCHIVE) -Wl,--no-whole-archive
# Only the command uses it, as a sandboxed worker process. Empty, it is built without.
SECCOMP_LIBS ?= $(if $(filter linux,$(PLATFORM)),$(shell pkg-config --silence-errors --libs libseccomp))
# For tidepool.redis. With REDIS_PC empty, that module only says what to install.
found = $(shell for name in $1; do pkg-config --exists $$name && echo $$name && break; done)
REDIS_PC ?= $(and $(call found,hiredis),$(call found,msgpack-c msgpack),hiredis $(call found,msgpack-c msgpack) \
	$(and $(call found,hiredis_ssl),$(call found,openssl),hiredis_ssl openssl))
REDIS_FLAGS = $(if $(REDIS_PC),-DTIDEPOOL_HIREDIS $(if $(filter hiredis_ssl,$(REDIS_PC)),-DTIDEPOOL_TLS) \
	$(patsubst -I%,-isystem %,$(shell pkg-config --cflags $(REDIS_PC))))
REDIS_LIBS = $(if $(REDIS_PC),$(shell pkg-config --libs $(REDIS_PC)))
# The compiler knows its own binutils, which matters when it is a cross compiler.
OBJCOPY ?= $(shell $(CC) -print-prog-name=objcopy)
# linux, or posix for a system without Linux's own calls.
PLATFORM ?= $(if $(findstring linux,$(shell $(CC) -dumpmachine)),linux,posix)
PLATFORM := $(PLATFORM)
CFLAGS ?= -O2 -g

# One of: reference, asan, tsan, coverage. See docs/testing.md.
VARIANT ?=
BUILD ?= build$(if $(VARIANT),/$(VARIANT))
FLAGS_reference := -DTIDEPOOL_ASSERTIONS -fsanitize=address,undefined -fno-sanitize-recover=all -fno-omit-frame-pointer
FLAGS_asan := $(FLAGS_reference) -DTIDEPOOL_ADDRESS_SANITIZER
FLAGS_fuzz := $(FLAGS_asan) -fsanitize=fuzzer-no-link
# Without call tracking, which Lua's longjmp would overflow.
FLAGS_tsan := -DTIDEPOOL_ASSERTIONS -fsanitize=thread --param tsan-instrument-func-entry-exit=0 -DTIDEPOOL_THREAD_SANITIZER
FLAGS_coverage := --coverage -fprofile-update=atomic -O0

WARNINGS := -Wall -Wextra -Wshadow -Wconversion -Wstrict-prototypes -Wformat=2 \
	-Wno-missing-field-initializers -Wno-format-nonliteral
PROJECT_FLAGS = -std=c11 -D_XOPEN_SOURCE=700 -Isrc $(patsubst -I%,-isystem %,$(LUA_CFLAGS)) $(WARNINGS) \
	-D_FILE_OFFSET_BITS=64 $(if $(SECCOMP_LIBS),-DTIDEPOOL_SECCOMP) $(if $(filter posix,$(PLATFORM)),-DTIDEPOOL_POSIX)
COMPILE = $(CC) $(PROJECT_FLAGS) $(CPPFLAGS) $(CFLAGS) $(FLAGS_$(VARIANT)) -pthread \
	-fPIC -fno-plt -fvisibility=hidden -MMD -MP
LINK = $(CC) $(CFLAGS) $(FLAGS_$(VARIANT)) $(LDFLAGS) -pthread
SYSTEM_LIBS := -ldl -lm

OTHER_ARENA := $(if $(filter reference,$(VARIANT)),%/arena.c %/slabs.c,%/arena_reference.c)
OTHER_PLATFORM := %/platform_$(if $(filter linux,$(PLATFORM)),posix,linux).c
SOURCES := $(filter-out src/cli/% src/worker/% src/redis/% $(OTHER_ARENA) $(OTHER_PLATFORM),$(wildcard src/*/*.c))
OBJECTS := $(SOURCES:%.c=$(BUILD)/obj/%.o) $(BUILD)/obj/built_ins.o
HOST_OBJECTS := $(patsubst %.c,$(BUILD)/obj/%.o,$(wildcard src/cli/*.c src/worker/*.c))

HOST := $(BUILD)/bin/tidepool
MODULE := $(BUILD)/lua/tidepool.so
REDIS_MODULE := $(BUILD)/lua/tidepool/redis.so
STATIC := $(BUILD)/lib/libtidepool.a
SHARED := $(BUILD)/lib/libtidepool.so.$(VERSION)

.PHONY: all help deps demo demo-plugins demo-redis install uninstall dist clean always
.DELETE_ON_ERROR:
.SECONDARY:

# One short line for each file; V=1 shows the commands instead.
ifndef V
.SILENT:
endif
IS_QUIET := $(V)$(findstring s,$(firstword -$(MAKEFLAGS)))
say = @mkdir -p $(@D)$(if $(IS_QUIET),, && printf '  %-6s %s\n' $1 $2)

# Rewritten only when the flags change, so that what depends on it is rebuilt then.
FLAGS_FILE := $(BUILD)/flags

all: $(HOST) $(MODULE) $(REDIS_MODULE) $(STATIC) $(SHARED)

help:
	@echo 'make            build under build/; V=1 shows the commands'
	@echo 'make deps       install the Debian packages that the other goals given need'
	@echo 'make demo       run a word count; demo-plugins runs untrusted plugins, and demo-redis a queue'
	@echo 'make test       run the specs and the C tests'
	@echo 'make install    and uninstall, with PREFIX and DESTDIR'
	@echo 'make dist       make a source tarball'
	@echo 'make bench, sanitize, lint, coverage, fuzz, soak, ports: see docs/testing.md'

# What `make deps` has put there.
export PATH := $(PATH):$(CURDIR)/build/programs

# With `deps` among the goals, everything else waits for it, under -j too.
AFTER_DEPS := $(filter deps,$(MAKECMDGOALS))

$(FLAGS_FILE): always | $(AFTER_DEPS)
	@mkdir -p $(@D)
	@flags='$(subst ','\'',$(COMPILE) $(LINK) $(LUA_LIBS) $(REDIS_FLAGS))'; \
	  [ "$$flags" = "$$(cat $@ 2>/dev/null)" ] || printf '%s\n' "$$flags" > $@

deps:
	@sh .ci/deps $(or $(filter-out deps,$(MAKECMDGOALS)),test)

$(BUILD)/obj/%.o: %.c $(FLAGS_FILE) | $(AFTER_DEPS)
	$(call say,CC,$<)
	$(COMPILE) -c $< -o $@

$(BUILD)/built_ins.c: $(sort $(wildcard lua/tidepool/*.lua))
$(BUILD)/redis_parts.c: $(sort $(wildcard lua/redis/*.lua))
$(BUILD)/built_ins.c $(BUILD)/redis_parts.c: Makefile
	$(call say,EMBED,$@)
	@{ echo '#include "stdlib/module_search.h"'; echo 'const struct built_in built_ins[] = {'; \
	  for file in $(filter %.lua,$^); do \
	    echo "{\"$$(basename $$file .lua)\", (const char *)(const unsigned char[]){"; \
	    od -An -v -tu1 $$file | sed 's/[0-9][0-9]*/&,/g'; echo '0}},'; \
	  done; echo '{0}};'; } > $@

$(BUILD)/obj/built_ins.o: $(BUILD)/built_ins.c $(FLAGS_FILE) | $(AFTER_DEPS)
	$(call say,CC,$<)
	$(COMPILE) -c $< -o $@

$(HOST): $(HOST_OBJECTS) $(OBJECTS)
	$(call say,LINK,$@)
	$(LINK) $^ $(if $(LUA_ARCHIVE),$(WHOLE_LUA),$(LUA_LIBS)) $(SECCOMP_LIBS) $(SYSTEM_LIBS) -o $@

# The interpreter brings Lua. nodelete keeps our code mapped under a signal handler or stuck worker.
$(MODULE): $(filter-out $(BUILD)/obj/src/api/%,$(OBJECTS))
	$(call say,LINK,$@)
	$(LINK) -shared -Wl,-z,nodelete $^ $(SYSTEM_LIBS) -o $@

# In one step, since which files it has is known only after `make deps`.
$(REDIS_MODULE): $(wildcard src/redis/*) src/tidepool.h $(BUILD)/redis_parts.c $(FLAGS_FILE) | $(AFTER_DEPS)
	$(call say,CC,$@)
	$(filter-out -MMD -MP,$(COMPILE)) $(REDIS_FLAGS) $(LDFLAGS) -shared -Wl,-z,nodelete \
	  $(if $(REDIS_PC),$(filter %.c,$^) src/base/text.c,src/redis/module.c) $(REDIS_LIBS) -o $@

$(SHARED): $(OBJECTS)
	$(call say,LINK,$@)
	$(LINK) -shared -Wl,-z,nodelete -Wl,-soname,$(SONAME) $^ $(LUA_LIBS) $(SYSTEM_LIBS) -o $@
	ln -sf $(@F) $(@D)/$(SONAME)
	ln -sf $(SONAME) $(@D)/libtidepool.so

# As one object with local symbols, so that ours cannot clash with an application's.
$(STATIC): $(OBJECTS)
	$(call say,AR,$@)
	$(CC) -r -nostdlib $^ -o $(BUILD)/obj/tidepool.o
	$(OBJCOPY) --localize-hidden $(BUILD)/obj/tidepool.o
	rm -f $@ && $(AR) rcs $@ $(BUILD)/obj/tidepool.o

demo: $(HOST)
	$(HOST) examples/word_count.lua LICENSE README.md docs/*.md src/*/*.[ch] lua/*/*.lua

demo-plugins: $(HOST) $(BUILD)/examples/fragile.so
	LUA_CPATH='$(BUILD)/examples/?.so;;' $(HOST) examples/run_plugins.lua examples/plugins

demo-redis: $(HOST) $(REDIS_MODULE)
	sh examples/queue/demo.sh $(HOST)

install: all
	install -d "$(DESTDIR)$(BINDIR)" "$(DESTDIR)$(INCLUDEDIR)" "$(DESTDIR)$(LIBDIR)/pkgconfig" \
	  "$(DESTDIR)$(LUA_CMODDIR)/tidepool" "$(DESTDIR)$(DATADIR)/man/man1" \
	  "$(DESTDIR)$(DATADIR)/tidepool/types/tidepool"
	install -m 755 $(HOST) "$(DESTDIR)$(BINDIR)"
	install -m 755 $(MODULE) "$(DESTDIR)$(LUA_CMODDIR)"
	install -m 755 $(REDIS_MODULE) "$(DESTDIR)$(LUA_CMODDIR)/tidepool"
	install -m 755 $(SHARED) "$(DESTDIR)$(LIBDIR)"
	ln -sf $(notdir $(SHARED)) "$(DESTDIR)$(LIBDIR)/$(SONAME)"
	ln -sf $(SONAME) "$(DESTDIR)$(LIBDIR)/libtidepool.so"
	install -m 644 $(STATIC) "$(DESTDIR)$(LIBDIR)"
	install -m 644 src/tidepool.h "$(DESTDIR)$(INCLUDEDIR)"
	install -m 644 docs/tidepool.1 "$(DESTDIR)$(DATADIR)/man/man1"
	install -m 644 lua/types/tidepool.lua "$(DESTDIR)$(DATADIR)/tidepool/types"
	install -m 644 lua/types/tidepool/redis.lua "$(DESTDIR)$(DATADIR)/tidepool/types/tidepool"
	printf '%s\n' 'prefix=$(PREFIX)' 'libdir=$(LIBDIR)' 'includedir=$(INCLUDEDIR)' '' \
	  'Name: tidepool' 'Description: An elastic thread pool for C functions and isolated Lua tasks' \
	  'Version: $(VERSION)' 'Requires: $(LUA_PC)' 'Cflags: -I"$${includedir}"' \
	  'Libs: -L"$${libdir}" -ltidepool' 'Libs.private: -pthread $(SYSTEM_LIBS)' \
	  > "$(DESTDIR)$(LIBDIR)/pkgconfig/tidepool.pc"

uninstall:
	rm -f "$(DESTDIR)$(BINDIR)/tidepool" "$(DESTDIR)$(LUA_CMODDIR)/tidepool.so" \
	  "$(DESTDIR)$(INCLUDEDIR)/tidepool.h" "$(DESTDIR)$(DATADIR)/man/man1/tidepool.1" \
	  "$(DESTDIR)$(DATADIR)/tidepool/types/tidepool.lua" "$(DESTDIR)$(LUA_CMODDIR)/tidepool/redis.so" \
	  "$(DESTDIR)$(DATADIR)/tidepool/types/tidepool/redis.lua" \
	  $(foreach file,$(notdir $(SHARED) $(STATIC)) $(SONAME) libtidepool.so pkgconfig/tidepool.pc,\
	    "$(DESTDIR)$(LIBDIR)/$(file)")
	-rmdir "$(DESTDIR)$(LUA_CMODDIR)/tidepool" "$(DESTDIR)$(DATADIR)/tidepool/types/tidepool" \
	  "$(DESTDIR)$(DATADIR)/tidepool/types" "$(DESTDIR)$(DATADIR)/tidepool"

dist:
	@mkdir -p build
	git archive --prefix=tidepool-$(VERSION)/ -o build/tidepool-$(VERSION).tar.gz HEAD

clean:
	rm -rf build

-include spec/rules.mk
-include $(shell find $(BUILD)/obj -name '*.d' 2>/dev/null)
