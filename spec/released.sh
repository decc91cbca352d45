#!/bin/sh
# `make released`: runs a released commit's manual, recipes, examples and tests of the C API against
# today's build. The C programs are compiled with that commit's header.
set -eu
commit=$1 checkout=$PWD place=build/released/$1
rm -rf "$place" && mkdir -p "$place/old" "$place/build/spec/c" "$place/build/examples"
git archive "$commit" | tar -x -C "$place/old"
cd "$place"

if [ -d old/lua/redis ]; then
  make -s -C old CFLAGS=-O0
  (cd "$checkout" && LUA_PATH='spec/fixtures/?.lua;;' build/bin/tidepool spec/released/stored.lua "$place/old/build/bin/tidepool")
fi

mv old/spec old/examples old/.busted old/README.md old/LICENSE .
# Some specs compare the manual, the header and the types with the build, so those are today's.
cp -r "$checkout/docs" .
for page in old/docs/*.md; do cp "$page" "docs/released-${page##*/}"; done
cp -rn "$checkout"/examples/* examples
ln -s "$checkout/src" "$checkout/lua" .
ln -s "$checkout/build/bin" "$checkout/build/lib" "$checkout/build/lua" "$checkout/build/flags" build

# An old test may compare its header's version with the library's.
sed -i "s/^#define TIDEPOOL_VERSION .*/$(grep '^#define TIDEPOOL_VERSION ' src/tidepool.h)/" old/src/tidepool.h
compile() { $CC $FLAGS -Iold/src -Ispec "$@" $LIBS; }
for module in spec/fixtures/*.c; do compile -fPIC -shared $module -o "build/spec/$(basename $module .c).so"; done
for module in examples/modules/*.c; do
  compile -fPIC -shared $module -o "build/examples/$(basename $module .c).so"
done
for source in spec/c/*.c examples/*.c; do
  case $source in */faults.c | */schedules.c | */parts.c | */fuzz_*) continue ;; esac
  case $source in examples/*) git -C "$checkout" cat-file -e "$commit:$source" 2>/dev/null || continue ;; esac
  compile $source -Lbuild/lib -ltidepool -Wl,-rpath,"$checkout/build/lib" -o build/${source%.c}
done
# These three look inside the library, so only today's can be built.
ln -s "$checkout/build/spec/c/faults" "$checkout/build/spec/c/schedules" \
  "$checkout/build/spec/c/parts" build/spec/c

set -- --filter-out='^C: faults' --filter-out='^C: schedules' --filter-out='^C: parts' \
  --filter-out='^the schedule test' --filter-out='^the build'
while IFS= read -r line; do
  case $line in
    '# Changelog: '*) grep -qF -- "${line#*: }" docs/changelog.md || { echo "no such entry: $line" >&2; exit 1; } ;;
    '' | '#'*) ;;
    *) set -- "$@" "--filter-out=$(printf %s "$line" | sed 's/[^[:alnum:] ]/%&/g')\$" ;;
  esac
done < "$checkout/spec/released/$commit.txt"
exec build/bin/tidepool "$checkout/examples/parallel_busted.lua" --busted="$BUSTED" $BUSTED_FLAGS "$@" \
  $(find spec -name '*_spec.lua' | grep -E '/(docs|recipes|examples|c|api)_spec')
