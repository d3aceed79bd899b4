#include "base/name_filter.h"

#include <stdlib.h>
#include <string.h>
#include <strings.h>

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
