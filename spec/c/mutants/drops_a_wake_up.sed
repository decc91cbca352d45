# A worker is handed a task, and not woken.
/^void worker_hand/,/^}/{/thread_wake/d}
