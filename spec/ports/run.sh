#!/usr/bin/env bash
# `make ports`: builds a copy of the tree for one other system, and runs the specs there.
# It changes nothing outside build/ports. NAME.txt lists what a port leaves out, and why.
set -euo pipefail
port=$1 place=$PWD/build/ports/$1
root=$place/root
host_libraries=/usr/lib/x86_64-linux-gnu
modules='lua-busted lua-dkjson lua-filesystem lua-lpeg lua-penlight lua-socket lua-expat
  lua-sql-sqlite3'
modules_of_5_4='lua-cjson lua-cqueues lua-luv'

mkdir -p "$place/tree"
rm -rf "$place"/tree/{docs,examples,lua,spec,src}
cp -a .busted LICENSE Makefile README.md docs examples lua spec src "$place/tree"
cd "$place/tree"
unset MAKEFLAGS
export CFLAGS='-O2 -g -Werror' LEFT_OUT=

leave_out() { for list; do LEFT_OUT+=" spec/ports/$list.txt"; done; }
run_specs() { make -s -j2 test "$@"; }

from_conda() { [ -d "$root" ] || micromamba create -qy -p "$root" -c conda-forge "$@"; }

# The first argument is a release of Debian. The machine's own settings for apt hold there too.
from_debian() {
  [ -e "$place/unpacked" ] && return
  rm -rf "$root"
  mmdebstrap --quiet --aptopt="$(apt-config dump Acquire)" "${@:3}" --include="$(echo $2)" "$1" "$root"
  touch "$place/unpacked"
}

with_conda_lua() {
  LUA_PATH=$(lua5.4 -e 'io.write(package.path)') LUA_CPATH=$(lua5.4 -e 'io.write(package.cpath)') \
    PKG_CONFIG_PATH=$root/lib/pkgconfig LDFLAGS="-Wl,-rpath,$root/lib ${LDFLAGS-}" \
    run_specs LUA="$root/bin/lua" LUA_PC=lua "$@"
}

# qemu runs every program of that processor, in a namespace that only these specs see.
emulated() {
  local architecture=$1 triplet=$2 processor=$3
  from_debian bookworm "lua5.4 liblua5.4-dev libhiredis-dev libmsgpack-dev $modules $modules_of_5_4" \
    --variant=extract --arch="$architecture"
  leave_out qemu few_modules no_seccomp
  export QEMU_LD_PREFIX=$root PATH=$root/lua:$PATH CC="$triplet-gcc --sysroot=$root"
  export PKG_CONFIG_SYSROOT_DIR=$root PKG_CONFIG_LIBDIR=$root/usr/lib/$triplet/pkgconfig
  export LDFLAGS=-Wl,-rpath-link,$root/usr/lib/$triplet STRIDE=11 SEEDS=30 ORACLE_SEEDS=4
  # Otherwise qemu can fork while another thread holds the lock of GLib's allocator, and the child hangs.
  export G_SLICE=always-malloc
  mkdir -p "$root/lua" && ln -sf "$root/usr/bin/lua5.4" "$root/lua"
  make -s -j2 specs
  unshare -rm sh -c "mount -t binfmt_misc none /proc/sys/fs/binfmt_misc &&
    cat /usr/lib/binfmt.d/qemu-$processor.conf > /proc/sys/fs/binfmt_misc/register && make -s test"
}

# Debian's Lua, its modules and hiredis are used as they are, with musl in the place of glibc.
on_musl() {
  local names=$root/libglibc_names.so
  mkdir -p "$root/include"
  ln -sf /usr/include/{hiredis,msgpack,msgpack.h,lua5.4/*.h,x86_64-linux-gnu/lua5.4-deb-multiarch.h} "$root/include"
  musl-gcc -O2 -fno-builtin -shared -fPIC spec/ports/glibc_names.c -o "$names"
  patchelf --output "$root/lua5.4" --set-interpreter /lib/ld-musl-x86_64.so.1 \
    --replace-needed libreadline.so.8 "$names" /usr/bin/lua5.4
  patchelf --set-rpath $host_libraries "$root/lua5.4"
  leave_out musl no_seccomp no_stream_list
  export CC=musl-gcc PATH=$root:$PATH CPPFLAGS="-isystem $root/include"
  export LDFLAGS="-Wl,--no-as-needed,--allow-shlib-undefined,-rpath,$host_libraries $names -L$root"
  ln -sf $host_libraries/lib{lua5.4,hiredis,msgpackc}.so "$root"
  run_specs SECCOMP_LIBS=
}

case $port in
  posix) leave_out posix no_seccomp no_stream_list && run_specs PLATFORM=posix ;;
  musl) on_musl ;;
  aarch64) emulated arm64 aarch64-linux-gnu aarch64 ;;
  armv7) emulated armhf arm-linux-gnueabihf arm ;;
  redis-i386)
    from_debian bookworm redis-tools --variant=extract --arch=i386
    patchelf --output "$root/redis-server" --set-interpreter "$root/lib/i386-linux-gnu/ld-linux.so.2" "$root/usr/bin/redis-check-rdb"
    patchelf --force-rpath --set-rpath "$root/lib/i386-linux-gnu:$root/usr/lib/i386-linux-gnu" "$root/redis-server"
    REDIS_SERVER=$root/redis-server run_specs BUSTED_FLAGS='spec/queues spec/conformance'
    ;;
  glibc-2.28)
    from_conda lua=5.4.8 sysroot_linux-64=2.28 libhiredis msgpack-c libseccomp
    sysroot=$root/x86_64-conda-linux-gnu/sysroot
    export CC="gcc --sysroot=$sysroot -B$sysroot/usr/lib64" PKG_CONFIG_LIBDIR=$root/lib/pkgconfig
    with_conda_lua
    ;;
  lua-5.4.*) from_conda "lua=${port#lua-}" && with_conda_lua ;;
  lua-5.5)
    from_debian forky "gcc libc6-dev make pkg-config liblua5.5-dev lua5.5 libseccomp-dev libhiredis-dev
      libmsgpack-c-dev libssl-dev openssl redis-server prometheus bsdutils $modules" --variant=apt
    leave_out lua_5_5 few_modules
    mkdir -p "$root/tree"
    echo '127.0.0.1 localhost' > "$root/etc/hosts"
    unshare -rm sh -c 'mount --bind . "$0/tree" && mount --rbind /proc "$0/proc" && mount --rbind /dev "$0/dev" &&
      chroot "$0" make -s -j2 -C /tree test LUA=lua5.5 LUA_PC=lua5.5' "$root"
    ;;
  *) echo "there is no port '$port'" >&2 && exit 2 ;;
esac
