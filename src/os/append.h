/* Files that several tasks append to. stdio writes a line whole only if that fits its buffer, and
 * glibc takes a size only together with the memory. */
#pragma once

#include <stdio.h>

enum { LONGEST_WHOLE_LINE = 1 << 20 };

/* For a file that nothing has been written to. It must then be closed by append_close. */
void append_by_lines(FILE *file);

/* fwrite and fclose, for any file. */
size_t append_write(FILE *file, const char *text, size_t size);
int append_close(FILE *file);
