# The stack opens although a worker is idle.
s/!pool->submit_stack_is_open && pool->counts.idle == 0 \&\&/!pool->submit_stack_is_open \&\&/
s/ && policy_place(&pool->counts, limits) == PLACE_IN_QUEUE//
