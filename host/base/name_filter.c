#include "base/name_filter.h"

#include <stdlib.h>
#include <string.h>
#include <strings.h>

enum { MOST_TAKERS = 1 << 16 };

static bool entry_matches(const char *entry, bool exact, const char *name, int port)
{
    entry += strspn(entry, " \t");
    const size_t length = strcspn(entry, ",: \t");
    if (length == 0 || strncasecmp(entry, name, length) != 0 || (exact && name[length]))
        return false;
    const long wanted_port = entry[length] == ':' ? strtol(entry + length + 1, NULL, 10) : 0;
    return port == 0 || wanted_port <= 0 || wanted_port == port;
}

bool wb_name_filter_accepts(const char *filter, const char *name, int port)
{
    if (!*filter)
        return true;
    const bool exclude = *filter == '^';
    filter += exclude;
    const bool exact = *filter == '=';
    filter += exact;
    for (;;) {
        if (entry_matches(filter, exact, name, port))
            return !exclude;
        filter = strchr(filter, ',');
        if (!filter)
            return exclude;
        filter++;
    }
}

static const char *next_entry(const char *entry)
{
    entry += strcspn(entry, ",");
    return entry + strspn(entry, ", \t");
}

static int takers_of(const char *entry)
{
    for (int field = 0; field < 2; field++) {
        entry += strcspn(entry, ",:");
        if (*entry++ != ':')
            return 1;
    }
    const long count = strtol(entry, NULL, 10);
    return count < 0 ? 0 : count < MOST_TAKERS ? (int)count : MOST_TAKERS;
}

void wb_name_filter_keep_nth(char *filter, int nth)
{
    const char *entry = filter + strspn(filter, "=, \t");
    int takers = 0;
    for (const char *each = entry; *each; each = next_entry(each))
        takers += takers_of(each);
    if (!takers)
        return;
    for (nth %= takers; nth >= takers_of(entry); entry = next_entry(entry))
        nth -= takers_of(entry);
    const size_t length = strcspn(entry, ",");
    memmove(filter + 1, entry, length);
    filter[1 + length] = '\0';
}
