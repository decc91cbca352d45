#include "wire/codec.h"

#include "shared/moved.h"
#include "value/error.h"

static const char *const reasons[REFUSALS] = {
    [REFUSED_HANDLE] =
        "a pool, a future, an actor or a shared userdata cannot cross to another process: let the "
        "script use it, with `when` or a channel, or use a pool of threads",
    [REFUSED_POINTER] = "a light userdata cannot cross to another process: send what it points to, "
                        "or use a pool of threads",
    [REFUSED_GONE] =
        "a moved file or socket can be delivered only once, and this one is gone: " CURE_FOR_GONE,
    [REFUSED_IN_SANDBOX] =
        "a moved file or socket cannot enter a sandbox: read it in the script, and send the text",
    [REFUSED_NO_DESCRIPTOR] = "this array cannot cross to another process, since it was made when "
                              "descriptors were short, or is larger than a file may be: make fewer "
                              "arrays, or raise `ulimit -n` or `-f`",
    [REFUSED_FROM_SANDBOX] = "an array cannot leave a sandboxed worker process: leave it out, "
                             "since the script sees what was written to it anyway",
    [REFUSED_DESCRIPTION] = "a class or a module's value cannot go from a task to a sandboxed "
                            "worker process: send plain data",
    [REFUSED_OUTPUT] =
        "a file that tasks write to cannot enter a sandbox, or leave the worker process "
        "that opened it: send the text",
    [REFUSED_MANY_FILES] = "at most 250 arrays and moved files can cross to another process at "
                           "once: send them in several tasks"};

static void deliver(lua_State *L, void *reason)
{
    error_raise(L, OUTCOME_TRANSFER, "%s", *(const char **)reason);
}

static void keep(void *reason)
{
    (void)reason;
}

static const struct handle_type refusal_type = {"tidepool.refusal", .retain = keep, .release = keep,
                                                .deliver = deliver, .enters_sandbox = true};

struct attachment refusal_attachment(enum refusal refusal)
{
    return (struct attachment){&refusal_type, (void *)&reasons[refusal]};
}

enum refusal refusal_of(struct attachment attachment)
{
    return attachment.type == &refusal_type
               ? (enum refusal)((const char *const *)attachment.object - reasons)
               : REFUSED_NOTHING;
}
