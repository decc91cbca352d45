# The second: a task is queued while the idle count is above zero, and claims no worker.
/^void scheduler_dispatch(/,/^}/s/scheduler_dispatch_queue(task->pool, 1);/if (task->pool->counts.idle > 0) workers_wake_idle(task->pool); else &/
s/bool claimed = /scheduler_dispatch_queue(pool, 0); &/
