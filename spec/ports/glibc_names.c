/* Debian builds Lua and its modules only for glibc. With these names they run on musl too. */
#define _GNU_SOURCE
#undef _FILE_OFFSET_BITS

#include <fcntl.h>
#include <pthread.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

// NOLINTBEGIN(bugprone-reserved-identifier,misc-unused-parameters,clang-analyzer-security.*)
#pragma GCC diagnostic ignored "-Wunused-parameter"

#define WITH_ARGUMENTS(call)                                                                       \
    va_list arguments;                                                                             \
    va_start(arguments, format);                                                                   \
    int length = call;                                                                             \
    va_end(arguments);                                                                             \
    return length

int __fprintf_chk(FILE *file, int flag, const char *format, ...)
{
    WITH_ARGUMENTS(vfprintf(file, format, arguments));
}

int __sprintf_chk(char *text, int flag, size_t room, const char *format, ...)
{
    WITH_ARGUMENTS(vsprintf(text, format, arguments));
}

int __snprintf_chk(char *text, size_t size, int flag, size_t room, const char *format, ...)
{
    WITH_ARGUMENTS(vsnprintf(text, size, format, arguments));
}

#define SAME_AS(type, name, parameters, call)                                                      \
    type name parameters                                                                           \
    {                                                                                              \
        return call;                                                                               \
    }

SAME_AS(int, __vfprintf_chk, (FILE * file, int flag, const char *format, va_list arguments),
        vfprintf(file, format, arguments))
SAME_AS(int, __vsnprintf_chk,
        (char *text, size_t size, int flag, size_t room, const char *format, va_list arguments),
        vsnprintf(text, size, format, arguments))
SAME_AS(void *, __memcpy_chk, (void *to, const void *from, size_t size), memcpy(to, from, size))
SAME_AS(void *, __memmove_chk, (void *to, const void *from, size_t size), memmove(to, from, size))
SAME_AS(void *, __memset_chk, (void *to, int byte, size_t size), memset(to, byte, size))
SAME_AS(char *, __strcpy_chk, (char *to, const char *from), strcpy(to, from))
SAME_AS(char *, __stpcpy_chk, (char *to, const char *from), stpcpy(to, from))
SAME_AS(char *, __realpath_chk, (const char *path, char *resolved), realpath(path, resolved))
SAME_AS(long, __fdelt_chk, (long descriptor), descriptor / 64)
SAME_AS(long, __sysconf, (int name), sysconf(name))
SAME_AS(int, __open64_2, (const char *path, int flags), open(path, flags))
SAME_AS(int, __register_atfork, (void (*prepare)(void), void (*parent)(void), void (*child)(void)),
        pthread_atfork(prepare, parent, child))
SAME_AS(const char *, gnu_get_libc_version, (void), "0.0")

#ifndef __GLIBC__ /* whose headers the linter reads */
#undef fcntl64
SAME_AS(int, arc4random_buf, (void *bytes, size_t size), getentropy(bytes, size))
SAME_AS(int, fcntl64, (int descriptor, int command, intptr_t argument),
        fcntl(descriptor, command, argument))
#endif

void __longjmp_chk(jmp_buf place, int value)
{
    longjmp(place, value);
}

/* The interpreter asks for readline, and no spec types at its prompt. */
const char *rl_readline_name;
SAME_AS(char *, readline, (const char *prompt), NULL)
SAME_AS(int, add_history, (const char *line), 0)
// NOLINTEND(bugprone-reserved-identifier,misc-unused-parameters,clang-analyzer-security.*)
