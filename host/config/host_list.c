#include "config/host_list.h"

#include <stdlib.h>
#include <string.h>

enum { MOST_DIGITS = 18 };

static const char name_characters[] = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ"
                                      "0123456789-_.";

typedef struct reader {
    const char *at;
    wb_host_list *list;
    bool in_first_entry;
} reader;

static bool skip(reader *r, char expected)
{
    const bool found = *r->at == expected;
    r->at += found;
    return found;
}

static bool extend_first(reader *r, const char *start, size_t length)
{
    if (!r->in_first_entry)
        return true;
    const size_t used = strlen(r->list->first);
    if (used + length >= sizeof r->list->first)
        return false;
    memcpy(r->list->first + used, start, length);
    return true;
}

static bool read_number(reader *r, long long *number)
{
    const size_t digits = strspn(r->at, "0123456789");
    if (!digits || digits > MOST_DIGITS)
        return false;
    *number = strtoll(r->at, NULL, 10);
    r->at += digits;
    return true;
}

/* "01-03,07]". The first number is copied as text, which keeps its leading zeros. */
static bool read_ranges(reader *r)
{
    for (bool first = true; first || skip(r, ','); first = false) {
        const char *start = r->at;
        long long low, high;
        if (!read_number(r, &low) || (first && !extend_first(r, start, (size_t)(r->at - start))))
            return false;
        high = low;
        if (skip(r, '-') && (!read_number(r, &high) || high < low))
            return false;
        r->list->has_several |= !first || high > low;
    }
    return skip(r, ']');
}

static bool read_entry(reader *r)
{
    for (const char *start = r->at;;) {
        const size_t length = strspn(r->at, name_characters);
        if (!extend_first(r, r->at, length))
            return false;
        r->at += length;
        if (!skip(r, '['))
            return r->at > start;
        if (!read_ranges(r))
            return false;
    }
}

bool wb_host_list_parse(const char *text, wb_host_list *list)
{
    *list = (wb_host_list){0};
    reader r = {text, list, true};
    while (read_entry(&r)) {
        if (!skip(&r, ','))
            return !*r.at;
        r.in_first_entry = false;
        list->has_several = true;
    }
    return false;
}
