/* Compiles a file to a cubin with NVRTC. A warning is a failure.
 * Usage: nvrtc SOURCE -arch=sm_NN OPTION... */
#include <nvrtc.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>

static void require(bool condition, const char *otherwise)
{
    if (!condition) {
        fprintf(stderr, "nvrtc: %s\n", otherwise);
        exit(1);
    }
}

static void check(nvrtcResult result)
{
    require(result == NVRTC_SUCCESS, nvrtcGetErrorString(result));
}

static const char *read_source(const char *path)
{
    static char source[1 << 16];
    FILE *file = fopen(path, "r");
    require(file, "cannot open the source");
    require(fread(source, 1, sizeof source - 1, file) && feof(file), "cannot read all the source");
    fclose(file);
    return source;
}

static void require_empty_log(nvrtcProgram program)
{
    size_t bytes;
    check(nvrtcGetProgramLogSize(program, &bytes));
    char *log = calloc(1, bytes + 1);
    require(log, "out of memory");
    check(nvrtcGetProgramLog(program, log));
    require(!log[0], log);
    free(log);
}

int main(int argc, char **argv)
{
    require(argc >= 3, "usage: nvrtc SOURCE -arch=sm_NN OPTION...");
    nvrtcProgram program;
    check(nvrtcCreateProgram(&program, read_source(argv[1]), "kernel.cu", 0, NULL, NULL));
    const nvrtcResult result = nvrtcCompileProgram(program, argc - 2, (const char **)argv + 2);
    require_empty_log(program);
    check(result);

    size_t bytes;
    check(nvrtcGetCUBINSize(program, &bytes));
    require(bytes, "there is no cubin");
    printf("NVRTC, %s: a cubin of %zu bytes\n", argv[2], bytes);
    check(nvrtcDestroyProgram(&program));
    return 0;
}
