/* What the fuzz targets share. */
#ifndef WB_TEST_FUZZ_H
#define WB_TEST_FUZZ_H

#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define invariant(condition) \
    ((condition)             \
         ? (void)0           \
         : (fprintf(stderr, "%s:%d: not true: %s\n", __FILE__, __LINE__, #condition), abort()))

typedef struct fuzz_input {
    const uint8_t *data;
    size_t left;
} fuzz_input;

/* Zeros follow the input's end. */
static inline void take_bytes(fuzz_input *input, void *to, size_t bytes)
{
    const size_t taken = bytes < input->left ? bytes : input->left;
    memset(to, 0, bytes);
    if (!taken)
        return;
    memcpy(to, input->data, taken);
    input->data += taken;
    input->left -= taken;
}

static inline uint8_t take_byte(fuzz_input *input)
{
    uint8_t byte;
    take_bytes(input, &byte, 1);
    return byte;
}

static inline uint64_t take_word(fuzz_input *input)
{
    uint64_t word;
    take_bytes(input, &word, sizeof word);
    return word;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

#endif
