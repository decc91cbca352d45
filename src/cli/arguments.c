#include "cli/cli.h"

#include "os/clock.h"
#include "os/text.h"
#include "tidepool.h"

#include <getopt.h>
#include <lua.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#define URL_VARIABLE "TIDEPOOL_REDIS_URL"

static const char usage[] =
    "usage: tidepool [options] script.lua [args]\n"
    "       tidepool serve URL --allow MODULE [options]   run a Redis queue's jobs; see its "
    "--help\n"
    "       tidepool status URL [--name NAME]             show Redis queues\n"
    "       tidepool queue list|show|retry|cancel ...     look into one, or change it\n"
    "Runs a " LUA_VERSION
    " script that can require \"tidepool\", and finishes the work it submitted.\n"
    "\n"
    "  -e code       run code\n"
    "  -l mod        require mod into the global mod; -l g=mod into the global g\n"
    "  -v            show the version\n"
    "  -E            ignore LUA_INIT, LUA_PATH and LUA_CPATH\n"
    "  -W            turn warnings on\n"
    "  --stats       print a table for each pool on stderr at exit\n"
    "  --trace FILE  record a trace that Perfetto opens\n"
    "  --profile FILE  sample where the processor time goes, as folded stacks\n"
    "  --grace SECS  after SIGINT or SIGTERM, give accepted work this long to finish\n"
    "  --help        show this text\n"
    "  --            stop reading options\n"
    "  -             read the script from stdin\n"
    "\n"
    "SIGQUIT (Ctrl-\\) shows where the script and each running task are, and the program goes on.\n"
    "Exit status: 0; 1 if the script raised or a task's failure went unread; 2 for bad usage;\n"
    "128 + the signal after SIGINT, SIGTERM or SIGHUP.\n";

/* Returns a copy of a URL that has a password, and overwrites that in the original, which other
 * programs can read. */
static char *take_secret_url(char *url)
{
    char *login = url ? strstr(url, "://") : NULL;
    char *host = login ? strrchr(login, '@') : NULL;
    char *parameter = login ? strstr(login, "password=") : NULL;
    char *copy = host || parameter ? strdup(url) : NULL;
    if (copy && parameter) {
        memset(parameter, '*', strlen(parameter));
    }
    if (copy && host) {
        memset(login + 3, '*', (size_t)(host - login - 3));
    }
    return copy;
}

static void hide_passwords(struct command_line *command)
{
    for (int i = command->script + 1; i < command->count; i++) {
        char *copy = take_secret_url(command->words[i]);
        command->words[i] = copy ? copy : command->words[i];
    }
    char *url = getenv(URL_VARIABLE);
    char *copy = take_secret_url(url);
    command->url = copy ? copy : url;
    if (copy) {
        unsetenv(URL_VARIABLE);
    }
}

int command_parse(struct command_line *command)
{
    static const struct option long_options[] = {{"help", no_argument, NULL, 'h'},
                                                 {"version", no_argument, NULL, 'v'},
                                                 {"stats", no_argument, NULL, 's'},
                                                 {"trace", required_argument, NULL, 't'},
                                                 {"grace", required_argument, NULL, 'g'},
                                                 {"profile", required_argument, NULL, 'p'},
                                                 {0}};
    bool shows_version = false;
    int option;
    while ((option = getopt_long(command->count, command->words, "+e:l:vEWh", long_options, NULL)) >
           0) {
        if (option == 'e' || option == 'l' || option == 'W') {
            command->actions[command->action_count++] = (struct action){(char)option, optarg};
        } else if (option == 'v') {
            shows_version = true;
        } else if (option == 'E') {
            command->ignores_environment = true;
        } else if (option == 's') {
            command->stats = true;
        } else if (option == 't') {
            command->trace = optarg;
        } else if (option == 'p') {
            command->profile = optarg;
        } else if (option == 'g') {
            char *end;
            double seconds = strtod(optarg, &end);
            if (end == optarg || *end || !(seconds >= 0)) {
                fprintf(stderr,
                        "tidepool: --grace takes a number of seconds, 0 or more (got '%s')\n",
                        label_of(optarg).text);
                return EXIT_USAGE;
            }
            command->grace = span_from_seconds(seconds);
        } else {
            fputs(usage, option == 'h' ? stdout : stderr);
            return option == 'h' ? EXIT_SUCCESS : EXIT_USAGE;
        }
    }
    command->script = optind;
    const char *word = command->words[optind];
    struct stat file;
    command->is_subcommand = word &&
                             is_among(word, (const char *[]){"serve", "status", "queue", NULL}) &&
                             (stat(word, &file) != 0 || S_ISDIR(file.st_mode));
    if (command->is_subcommand) {
        hide_passwords(command);
    }
    if (shows_version) {
        puts("tidepool " TIDEPOOL_VERSION " (" LUA_RELEASE ")");
    }
    if (command->script < command->count || command->action_count > 0) {
        return KEEP_GOING;
    }
    if (!shows_version) {
        fprintf(stderr, "tidepool: no script given\n%s", usage);
    }
    return shows_version ? EXIT_SUCCESS : EXIT_USAGE;
}
