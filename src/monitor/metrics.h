/* Every pool's statistics in Prometheus's text format. */
#pragma once

#include "base/buffer.h"

/* `out` has failed if memory ran out. */
void metrics_write(struct buffer *out);
