# The second: a task is queued while the idle count is above zero, and claims no worker.
/^void dispatch_task/,/^}/s/dispatch_queue(pool, 1);/if (pool->census.idle > 0) workers_rouse(pool); else &/
s/bool claimed = /dispatch_queue(pool, 0); &/
