#include <warpbell.h>

#include "base/library.h"

const char *wb_version(void)
{
#define VERSION_TEXT(major, minor, patch) WB_QUOTE(major) "." WB_QUOTE(minor) "." WB_QUOTE(patch)
    return VERSION_TEXT(WB_VERSION_MAJOR, WB_VERSION_MINOR, WB_VERSION_PATCH);
}
