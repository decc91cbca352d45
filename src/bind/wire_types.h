/* The handles that a link to a worker process must be able to make. */
#pragma once

#include "wire/codec.h"

extern const struct wire_types bind_wire_types;
