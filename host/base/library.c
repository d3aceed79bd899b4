#include "base/library.h"

#include <dlfcn.h>
#include <string.h>

#include "base/error.h"

wb_status wb_library_load(const char *file, const wb_symbol *symbols, size_t count, void *table)
{
    void *library = dlopen(file, RTLD_NOW | RTLD_LOCAL);
    if (!library)
        return wb_fail(WB_ERR_UNSUPPORTED, "%s", dlerror());
    for (size_t i = 0; i < count; i++) {
        void *function = dlsym(library, symbols[i].name);
        if (!function && !symbols[i].optional)
            return wb_fail(WB_ERR_UNSUPPORTED, "%s is too old: it lacks %s", file, symbols[i].name);
        memcpy((char *)table + symbols[i].offset, &function, sizeof function);
    }
    return WB_OK;
}
