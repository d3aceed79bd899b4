#include "config/nccl_conf.h"

#include <limits.h>
#include <pwd.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/error.h"

#define BLANKS " \t\r\n"
#define BYTE_ORDER_MARK "\xef\xbb\xbf"

const char *wb_nccl_system_conf = "/etc/nccl.conf";

static char *skip_prefix(char *text, const char *prefix)
{
    text += strncmp(text, prefix, strlen(prefix)) == 0 ? strlen(prefix) : 0;
    return text + strspn(text, BLANKS);
}

/* People write these files as they write shell scripts: with `export`, quotes and comments. */
static bool split(char *line, char **name, char **value)
{
    *name = skip_prefix(skip_prefix(skip_prefix(line, BYTE_ORDER_MARK), "export "), "export\t");
    char *equals = strchr(*name, '=');
    if (!equals || **name == '#')
        return false;
    *value = skip_prefix(equals, "=");
    (*name)[strcspn(*name, BLANKS "=")] = '\0';
    char *closing = **value == '"' || **value == '\'' ? strchr(*value + 1, **value) : NULL;
    *value += closing != NULL;
    *(closing ? closing : strchrnul(*value, '#')) = '\0';
    return true;
}

static wb_status append(wb_nccl_variable ***end, const char *name, const char *value,
                        const char *file)
{
    wb_nccl_variable *entry =
        malloc(sizeof *entry + strlen(name) + strlen(value) + strlen(file) + 3);
    if (!entry)
        return wb_fail_nomem(file);
    char *value_at = stpcpy(entry->text, name) + 1, *file_at = stpcpy(value_at, value) + 1;
    memcpy(file_at, file, strlen(file) + 1);
    entry->next = NULL;
    entry->name = entry->text;
    entry->value = value_at;
    entry->file = file_at;
    **end = entry;
    *end = &entry->next;
    return WB_OK;
}

static void warn_of(const char *path, int error)
{
    wb_set_errno_error(error, "NCCL's settings in %s are not used", path);
    wb_warn_once("%s", wb_last_error());
}

static wb_status read_file(const char *path, bool named, wb_nccl_variable ***end)
{
    FILE *file = fopen(path, "re");
    if (!file) {
        /* A container's HOME is often a folder that its user may not enter. */
        if (named || access(path, F_OK) == 0)
            warn_of(path, errno);
        return WB_OK;
    }
    wb_status status = WB_OK;
    char *line = NULL, *name, *value;
    size_t room = 0;
    for (ssize_t bytes; status == WB_OK && (bytes = getline(&line, &room, file)) > 0;) {
        if (strlen(line) != (size_t)bytes) {
            wb_warn_once("NCCL's settings in %s are not used: it has zero bytes, as UTF-16 does; "
                         "save it as UTF-8",
                         path);
            break;
        }
        /* Old Macs end lines with a carriage return alone. */
        for (char *rest = line, *part; status == WB_OK && (part = strsep(&rest, "\r"));)
            if (split(part, &name, &value))
                status = append(end, name, value, path);
    }
    if (ferror(file))
        warn_of(path, errno);
    free(line);
    fclose(file);
    return status;
}

static wb_status read_in_home(const char *home, wb_nccl_variable ***end)
{
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/.nccl.conf", home);
    return read_file(path, false, end);
}

/* NCCL takes the home folder from the user's entry, whatever HOME says. People expect HOME. */
static wb_status read_users_files(wb_nccl_variable ***end)
{
    const char *home = getenv("HOME");
    char texts[4096];
    struct passwd entry, *user = NULL;
    getpwuid_r(getuid(), &entry, texts, sizeof texts, &user);
    if (user)
        WB_TRY(read_in_home(user->pw_dir, end));
    return home && !(user && strcmp(home, user->pw_dir) == 0) ? read_in_home(home, end) : WB_OK;
}

wb_status wb_nccl_conf_read(wb_nccl_variable **list)
{
    wb_nccl_variable **end = list;
    *list = NULL;
    const char *named = getenv("NCCL_CONF_FILE");
    WB_TRY(named && *named ? read_file(named, true, &end) : read_users_files(&end));
    return read_file(wb_nccl_system_conf, false, &end);
}

void wb_nccl_conf_free(wb_nccl_variable *list)
{
    for (wb_nccl_variable *next; list; list = next) {
        next = list->next;
        free(list);
    }
}

const wb_nccl_variable *wb_nccl_conf_find(const wb_nccl_variable *list, const char *name)
{
    while (list && strcmp(list->name, name) != 0)
        list = list->next;
    return list;
}
