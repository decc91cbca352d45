/* Checks bytes from another process against transfer/format.h, so that unpack.c need check nothing.
 */
#pragma once

#include "transfer/parcel.h"

enum trust {
    TRUST_PLAIN_DATA, /* tables, scalars, errors and handles */
    TRUST_CODE,       /* also bytecode, which nothing can verify, names, classes and __transfer */
    TRUST_POINTERS    /* also light userdata: the parcel is of this process */
};

/* NULL if the parcel is sound, and otherwise what is wrong. */
const char *parcel_check(const struct parcel *parcel, enum trust trust);

extern const char check_ran_out_of_memory[];

struct description;
bool description_is_well_formed(const struct description *description);
