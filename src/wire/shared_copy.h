/* A whole frozen graph as a parcel of plain tables, and back. Each table keeps its number. */
#pragma once

#include "value/frozen.h"
#include "value/parcel.h"

/* False when out of memory. */
bool shared_to_parcel(const struct frozen *frozen, struct parcel *empty);

/* Gives the root, for a checked parcel of one value. NULL if that is not plain data, or when out of
 * memory. */
const struct frozen_table *shared_from_parcel(const struct parcel *parcel);
