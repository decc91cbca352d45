#!/bin/sh
# Starts a private server and two workers, runs submit.lua, and stops them.
#   sh examples/queue/demo.sh PATH_OF_TIDEPOOL
set -eu
tidepool=$1 here=$(dirname "$0") folder=$(mktemp -d) workers=
export LUA_PATH="$here/?.lua;;" TIDEPOOL_REDIS_URL="unix://$folder/socket"

"${REDIS_SERVER:-redis-server}" --port 0 --unixsocket "$folder/socket" --dir "$folder" \
  --appendonly yes >"$folder/log" &
server=$!
trap '[ -z "$workers" ] || { kill $workers; wait $workers; }; kill $server; wait; rm -r "$folder"' EXIT
trap 'exit 1' INT TERM
until "$tidepool" status >/dev/null 2>&1; do
  kill -0 $server
  sleep 0.05
done

for _ in 1 2; do
  "$tidepool" serve --name primes --allow primes --max-workers 1 &
  workers="$workers $!"
done
"$tidepool" "$here/submit.lua" "$TIDEPOOL_REDIS_URL"
"$tidepool" status --name primes
