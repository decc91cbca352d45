/* The standard output streams, which tasks share with each other and with a progress bar. */
#pragma once

#include <stdbool.h>
#include <stdio.h>

/* One fwrite, above the bar if there is one. False, with errno set, if it failed. */
bool console_write(FILE *stream, const char *text, size_t size);

/* Writes a line of tidepool's own to stderr. */
void console_warn(const char *message);

/* Keeps `bar` on the last line of stderr. NULL leaves the last one standing, and moves on. */
void console_set_bar(const char *bar);

/* As fwrite, which in glibc counts a line as written although its flush has failed. */
size_t write_checked(FILE *stream, const char *text, size_t size);
