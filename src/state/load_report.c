#include "state/load_report.h"

#include "os/forks.h"
#include "os/text.h"

#include <stdio.h>

enum { MOST_VERDICTS = 256 };

struct verdict verdict_of(const char *module, enum cure cure, const char *format, const char *cause)
{
    struct verdict verdict = {.cure = cure};
    snprintf(verdict.module, sizeof verdict.module, "%s", module);
    snprintf(verdict.reason, sizeof verdict.reason, format, label_of(cause).text);
    return verdict;
}

bool load_report_add(struct load_report *report, const struct verdict *verdict)
{
    global_lock(LOCK_VERDICTS);
    const struct verdict *all = (const void *)report->verdicts.data;
    size_t count = report->verdicts.size / sizeof *all;
    size_t i = 0;
    while (i < count && strcmp(all[i].module, verdict->module) != 0) {
        i++;
    }
    if (i == count && count < MOST_VERDICTS) {
        buffer_append(&report->verdicts, verdict, sizeof *verdict);
    }
    global_unlock(LOCK_VERDICTS);
    return i == count && count < MOST_VERDICTS;
}

bool load_report_get(struct load_report *report, size_t index, struct verdict *verdict)
{
    global_lock(LOCK_VERDICTS);
    bool exists = index < report->verdicts.size / sizeof *verdict;
    if (exists) {
        memcpy(verdict, report->verdicts.data + index * sizeof *verdict, sizeof *verdict);
    }
    global_unlock(LOCK_VERDICTS);
    return exists;
}
