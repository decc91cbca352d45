# A worker is handed a task, and not woken.
/^void scheduler_hand/,/^}/{/thread_wake/d}
