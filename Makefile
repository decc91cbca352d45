# `make` builds the command, the Lua module and the libraries under build/, and installs nothing.
# `make help` lists the rest.

VERSION := $(shell sed -n 's/^.define TIDEPOOL_VERSION "\(.*\)"/\1/p' src/tidepool.h)

PREFIX ?= /usr/local
BINDIR ?= $(PREFIX)/bin
LIBDIR ?= $(PREFIX)/lib
INCLUDEDIR ?= $(PREFIX)/include
DATADIR ?= $(PREFIX)/share
LUA_CMODDIR ?= $(PREFIX)/lib/lua/$(shell pkg-config --modversion $(LUA_PC) | cut -d. -f1,2)

# linux, macos, or other for FreeBSD and its like.
TARGET := $(shell $(CC) -dumpmachine)
SYSTEM := $(if $(findstring linux,$(TARGET)),linux,$(if $(findstring darwin,$(TARGET))$(findstring macos,$(TARGET)),macos,other))
# linux, or posix to use none of Linux's own calls.
PLATFORM ?= $(if $(filter linux,$(SYSTEM)),linux,posix)

# Recursive, so that they are looked up after `make deps` has installed Lua.
found = $(shell for name in $1; do pkg-config --exists $$name && echo $$name && break; done)
LUA ?= $(if $(filter other,$(SYSTEM)),lua54,lua5.4)
LUA_PC ?= $(if $(filter other,$(SYSTEM)),lua-5.4,lua5.4)
LUA_CFLAGS ?= $(shell pkg-config --cflags $(LUA_PC))
LUA_LIBS ?= $(shell pkg-config --libs $(LUA_PC))
# Lua runs about a tenth faster linked into the command, as it is into Debian's lua5.4.
LUA_ARCHIVE ?= $(wildcard $(shell pkg-config --silence-errors --variable=libdir $(LUA_PC))/lib$(LUA_PC).a)
# Only the command uses it, as a sandboxed worker process. Empty, it is built without.
SECCOMP_LIBS ?= $(if $(filter linux,$(PLATFORM)),$(shell pkg-config --silence-errors --libs libseccomp))
# For tidepool.redis. With REDIS_PC empty, that module only says what to install.
REDIS_PC ?= $(and $(call found,hiredis),$(call found,msgpack-c msgpack),hiredis $(call found,msgpack-c msgpack) \
	$(and $(call found,hiredis_ssl),$(call found,openssl),hiredis_ssl openssl))
REDIS_FLAGS = $(if $(REDIS_PC),-DTIDEPOOL_HIREDIS $(if $(filter hiredis_ssl,$(REDIS_PC)),-DTIDEPOOL_TLS) \
	$(patsubst -I%,-isystem %,$(shell pkg-config --cflags $(REDIS_PC))))
REDIS_LIBS = $(if $(REDIS_PC),$(shell pkg-config --libs $(REDIS_PC)))
# The compiler knows its own binutils, which matters when it is a cross compiler.
OBJCOPY ?= $(shell $(CC) -print-prog-name=objcopy)
CFLAGS ?= -O2 -g

# One of: reference, asan, tsan, coverage. See docs/testing.md.
VARIANT ?=
BUILD ?= build$(if $(VARIANT),/$(VARIANT))
# -Og, since optimising instrumented code takes longer than running it.
FLAGS_reference := -Og -DTIDEPOOL_ASSERTIONS -fsanitize=address,undefined -fno-sanitize-recover=all -fno-omit-frame-pointer
FLAGS_asan := $(FLAGS_reference) -DTIDEPOOL_ADDRESS_SANITIZER
FLAGS_fuzz := $(FLAGS_asan) -fsanitize=fuzzer-no-link
# Without call tracking, which Lua's longjmp would overflow.
FLAGS_tsan := -Og -DTIDEPOOL_ASSERTIONS -fsanitize=thread --param tsan-instrument-func-entry-exit=0 -DTIDEPOOL_THREAD_SANITIZER
FLAGS_coverage := --coverage -fprofile-update=atomic -O0

WARNINGS := -Wall -Wextra -Wshadow -Wconversion -Wstrict-prototypes -Wformat=2 \
	-Wno-missing-field-initializers -Wno-format-nonliteral
PROJECT_FLAGS = -std=c11 $(FEATURES) -Isrc $(patsubst -I%,-isystem %,$(LUA_CFLAGS)) $(WARNINGS) \
	-D_FILE_OFFSET_BITS=64 $(if $(SECCOMP_LIBS),-DTIDEPOOL_SECCOMP) $(if $(filter posix,$(PLATFORM)),-DTIDEPOOL_POSIX)
COMPILE = $(CC) $(PROJECT_FLAGS) $(CPPFLAGS) $(CFLAGS) $(FLAGS_$(VARIANT)) -pthread \
	-fPIC -fno-plt -fvisibility=hidden -MMD -MP
LINK = $(CC) $(CFLAGS) $(FLAGS_$(VARIANT)) $(LDFLAGS) -pthread

# Elsewhere, naming a standard hides all that it lacks.
FEATURES := $(if $(filter linux,$(SYSTEM)),-D_XOPEN_SOURCE=700)
SYSTEM_LIBS := $(if $(filter linux,$(SYSTEM)),-ldl) -lm

# A module gets Lua from its interpreter. Our code must stay mapped under a signal handler or a stuck
# worker: hence nodelete, while macOS never unloads a library that has thread-local variables.
ifeq ($(SYSTEM),macos)
SONAME := libtidepool.0.dylib
SHARED_NAMES := libtidepool.$(VERSION).dylib $(SONAME) libtidepool.dylib
AS_MODULE := -shared -Wl,-undefined,dynamic_lookup
AS_LIBRARY := -shared -Wl,-install_name,$(LIBDIR)/$(SONAME)
WHOLE_LUA = -Wl,-export_dynamic,-force_load,$(LUA_ARCHIVE)
else
SONAME := libtidepool.so.0
SHARED_NAMES := libtidepool.so.$(VERSION) $(SONAME) libtidepool.so
AS_MODULE := -shared -Wl,-z,nodelete
AS_LIBRARY := $(AS_MODULE) -Wl,-soname,$(SONAME)
WHOLE_LUA = -Wl,-E,--whole-archive $(LUA_ARCHIVE) -Wl,--no-whole-archive
endif

OTHER_ARENA := $(if $(filter reference,$(VARIANT)),%/arena.c %/slabs.c,%/arena_reference.c)
OTHER_PLATFORM := src/os/%_$(if $(filter linux,$(PLATFORM)),posix,linux).c
SOURCES := $(filter-out src/cli/% src/process/child_% src/redis/% $(OTHER_ARENA) $(OTHER_PLATFORM),$(wildcard src/*/*.c))
OBJECTS := $(SOURCES:%.c=$(BUILD)/obj/%.o) $(BUILD)/obj/built_ins.o
HOST_SOURCES := $(filter-out %/in_interpreter.c,$(wildcard src/cli/*.c src/process/child_*.c))
HOST_OBJECTS := $(HOST_SOURCES:%.c=$(BUILD)/obj/%.o)
MODULE_OBJECTS := $(filter-out $(BUILD)/obj/src/api/%,$(OBJECTS))

HOST := $(BUILD)/bin/tidepool
MODULE := $(BUILD)/lua/tidepool.so
REDIS_MODULE := $(BUILD)/lua/tidepool/redis.so
STATIC := $(BUILD)/lib/libtidepool.a
SHARED := $(BUILD)/lib/$(firstword $(SHARED_NAMES))
AMALGAMATION := $(BUILD)/tidepool.c $(BUILD)/tidepool.h

.PHONY: all help deps demo demo-plugins demo-redis amalgamation rock install uninstall dist clean always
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
	@echo 'make deps       install the Debian packages that the other goals need, or name another system'\''s'
	@echo 'make demo       run a word count; demo-plugins runs untrusted plugins, and demo-redis a queue'
	@echo 'make test       run the specs and the C tests'
	@echo 'make install    and uninstall, with PREFIX and DESTDIR'
	@echo 'make amalgamation  write build/tidepool.c and tidepool.h, to be copied into a project'
	@echo 'make dist       make a source tarball'
	@echo 'make bench, sanitize, lint, coverage, fuzz, soak, ports: see docs/testing.md'

# What `make deps` has put there.
export PATH := $(PATH):$(CURDIR)/build/programs

# With `deps` among the goals, everything else waits for it, under -j too.
AFTER_DEPS := $(filter deps,$(MAKECMDGOALS))

$(FLAGS_FILE): always | $(AFTER_DEPS)
	@mkdir -p $(@D)
	@flags='$(subst ','\'',$(COMPILE) $(LINK) $(AS_LIBRARY) $(LUA_LIBS) $(REDIS_FLAGS))'; \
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
	@{ echo '#include "state/module_search.h"'; echo 'const struct built_in built_ins[] = {'; \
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

$(MODULE): $(MODULE_OBJECTS)
	$(call say,LINK,$@)
	$(LINK) $(AS_MODULE) $^ $(SYSTEM_LIBS) -o $@

# The Lua that LuaRocks names may have no library. So a rock's module has the command in it, and a
# script for that Lua's interpreter starts it.
rock: $(BUILD)/rock/tidepool $(BUILD)/rock/tidepool.so $(REDIS_MODULE)

$(BUILD)/rock/tidepool.so: $(MODULE_OBJECTS) $(filter-out %/program.o,$(HOST_OBJECTS)) $(BUILD)/obj/src/cli/in_interpreter.o
	$(call say,LINK,$@)
	$(LINK) $(AS_MODULE) $^ $(SECCOMP_LIBS) $(SYSTEM_LIBS) -o $@

$(BUILD)/rock/tidepool: src/cli/in_interpreter.lua always
	$(call say,SCRIPT,$@)
	{ echo "#!$$(command -v '$(LUA)') -E"; cat $<; } > $@ && chmod +x $@

# In one step, since which files it has is known only after `make deps`.
$(REDIS_MODULE): $(wildcard src/redis/*) src/tidepool.h $(BUILD)/redis_parts.c $(FLAGS_FILE) | $(AFTER_DEPS)
	$(call say,CC,$@)
	$(filter-out -MMD -MP,$(COMPILE)) $(REDIS_FLAGS) $(LDFLAGS) $(AS_MODULE) \
	  $(if $(REDIS_PC),$(filter %.c,$^) src/os/text.c,src/redis/open.c) $(REDIS_LIBS) -o $@

$(SHARED): $(OBJECTS)
	$(call say,LINK,$@)
	$(LINK) $(AS_LIBRARY) $^ $(LUA_LIBS) $(SYSTEM_LIBS) -o $@
	$(call link_names,$(@D))

link_names = for name in $(wordlist 2,3,$(SHARED_NAMES)); do ln -sf $(notdir $(SHARED)) "$1/$$name"; done

amalgamation: $(AMALGAMATION)

$(BUILD)/tidepool.c: src/amalgamate.lua $(wildcard src/*.h src/*/*.[ch]) $(BUILD)/built_ins.c | $(AFTER_DEPS)
	$(call say,JOIN,$@)
	$(LUA) $< $(sort $(filter-out src/redis/% %/arena_reference.c %/in_interpreter.c,$(filter %.c,$^))) > $@

$(BUILD)/tidepool.h: src/tidepool.h
	$(call say,COPY,$@)
	cp $< $@

# As one object with local symbols, so that ours cannot clash with an application's. objcopy cannot
# make that of Mach-O.
ifeq ($(SYSTEM),macos)
$(BUILD)/obj/tidepool.o: $(AMALGAMATION) $(FLAGS_FILE)
	$(call say,CC,$<)
	$(COMPILE) -c $< -o $@
else
$(BUILD)/obj/tidepool.o: $(OBJECTS)
	$(CC) -r -nostdlib $^ -o $@
	$(OBJCOPY) --localize-hidden $@
endif

$(STATIC): $(BUILD)/obj/tidepool.o
	$(call say,AR,$@)
	rm -f $@ && $(AR) rcs $@ $<

demo: $(HOST)
	$(HOST) examples/word_count.lua LICENSE README.md docs/*.md src/*/*.[ch] lua/*/*.lua

demo-plugins: $(HOST) $(BUILD)/examples/fragile.so
	LUA_CPATH='$(BUILD)/examples/?.so;;' $(HOST) examples/run_plugins.lua examples/plugins

demo-redis: $(HOST) $(REDIS_MODULE)
	sh examples/queue/demo.sh $(HOST)

CMAKE_FILES := tidepool-config.cmake tidepool-config-version.cmake
CMAKEDIR = $(LIBDIR)/cmake/tidepool

install: all
	install -d "$(DESTDIR)$(BINDIR)" "$(DESTDIR)$(INCLUDEDIR)" "$(DESTDIR)$(LIBDIR)/pkgconfig" "$(DESTDIR)$(CMAKEDIR)" \
	  "$(DESTDIR)$(LUA_CMODDIR)/tidepool" "$(DESTDIR)$(DATADIR)/man/man1" \
	  "$(DESTDIR)$(DATADIR)/tidepool/types/tidepool"
	install -m 755 $(HOST) "$(DESTDIR)$(BINDIR)"
	install -m 755 $(MODULE) "$(DESTDIR)$(LUA_CMODDIR)"
	install -m 755 $(REDIS_MODULE) "$(DESTDIR)$(LUA_CMODDIR)/tidepool"
	install -m 755 $(SHARED) "$(DESTDIR)$(LIBDIR)"
	$(call link_names,$(DESTDIR)$(LIBDIR))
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
	for file in $(CMAKE_FILES); do sed -e 's|@VERSION@|$(VERSION)|' -e 's|@LIBRARY@|$(LIBDIR)/$(notdir $(SHARED))|' \
	  -e 's|@INCLUDEDIR@|$(INCLUDEDIR)|' -e 's|@LUA_CFLAGS@|$(LUA_CFLAGS)|' -e 's|@LUA_LIBS@|$(LUA_LIBS)|' \
	  src/cmake/$$file.in > "$(DESTDIR)$(CMAKEDIR)/$$file" || exit; done

uninstall:
	rm -f "$(DESTDIR)$(BINDIR)/tidepool" "$(DESTDIR)$(LUA_CMODDIR)/tidepool.so" \
	  "$(DESTDIR)$(INCLUDEDIR)/tidepool.h" "$(DESTDIR)$(DATADIR)/man/man1/tidepool.1" \
	  "$(DESTDIR)$(DATADIR)/tidepool/types/tidepool.lua" "$(DESTDIR)$(LUA_CMODDIR)/tidepool/redis.so" \
	  "$(DESTDIR)$(DATADIR)/tidepool/types/tidepool/redis.lua" \
	  $(foreach file,$(notdir $(STATIC)) $(SHARED_NAMES) pkgconfig/tidepool.pc $(CMAKE_FILES:%=cmake/tidepool/%),\
	    "$(DESTDIR)$(LIBDIR)/$(file)")
	-rmdir "$(DESTDIR)$(LUA_CMODDIR)/tidepool" "$(DESTDIR)$(DATADIR)/tidepool/types/tidepool" \
	  "$(DESTDIR)$(DATADIR)/tidepool/types" "$(DESTDIR)$(DATADIR)/tidepool" "$(DESTDIR)$(CMAKEDIR)"

dist:
	@mkdir -p build
	git archive --prefix=tidepool-$(VERSION)/ -o build/tidepool-$(VERSION).tar.gz HEAD

clean:
	rm -rf build

-include spec/rules.mk
-include $(shell find $(BUILD)/obj -name '*.d' 2>/dev/null)
