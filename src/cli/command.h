/* The tidepool command's arguments. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

enum { EXIT_USAGE = 2, KEEP_GOING = -1 };

/* One -e, -l or -W, in the order given. */
struct action {
    char option;
    const char *argument;
};

struct command {
    int count;
    char **words;
    int script; /* its index in `words`; `count` if there is none */
    struct action *actions;
    int action_count;
    const char *trace;  /* may be NULL */
    int64_t grace;      /* 0 for none */
    bool is_subcommand; /* the script's place has `serve` or `status`, and there is no such file */
    bool stats;
    bool ignores_environment;
};

/* KEEP_GOING, or the status to exit with. `actions` has room for `count`. */
int command_parse(struct command *command);
