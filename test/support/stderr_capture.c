#include "support/stderr_capture.h"

#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

static int real_stderr, file;

void capture_stderr(void)
{
    real_stderr = dup(STDERR_FILENO);
    file = memfd_create("stderr", MFD_CLOEXEC);
    dup2(file, STDERR_FILENO);
}

const char *captured_stderr(void)
{
    static char text[16384];
    const ssize_t length = pread(file, text, sizeof text - 1, 0);
    text[length > 0 ? length : 0] = '\0';
    return text;
}

const char *release_stderr(void)
{
    const char *text = captured_stderr();
    dup2(real_stderr, STDERR_FILENO);
    close(real_stderr);
    close(file);
    return text;
}

int count_occurrences(const char *text, const char *part)
{
    int count = 0;
    for (; (text = strstr(text, part)); text++)
        count++;
    return count;
}
