/* Signals as people write them. */
#pragma once

/* As "SIGTERM". NULL for one that has no name. */
const char *signal_name(int number);

/* From "TERM", "SIGTERM", "RTMIN+1" or a number. 0 if it is none of those. */
int signal_named(const char *name);
