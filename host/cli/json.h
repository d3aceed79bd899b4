/* Writes one JSON document as it goes. `key` is NULL in an array and for the document itself. */
#ifndef WB_CLI_JSON_H
#define WB_CLI_JSON_H

#include <stdbool.h>
#include <stdio.h>

/* Start with {.to = file}. */
typedef struct json_writer {
    FILE *to;
    int depth;
    bool follows_value;
} json_writer;

void json_begin_object(json_writer *json, const char *key);
void json_end_object(json_writer *json);
void json_begin_array(json_writer *json, const char *key);
void json_end_array(json_writer *json);

/* NULL gives null. A byte that is not part of valid UTF-8 becomes the text \xNN. */
void json_string(json_writer *json, const char *key, const char *text);
void json_integer(json_writer *json, const char *key, long long value);
void json_real(json_writer *json, const char *key, double value); /* null unless finite */
void json_bool(json_writer *json, const char *key, bool value);
void json_null(json_writer *json, const char *key);

#endif
