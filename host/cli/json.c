#include "cli/json.h"

#include <math.h>

/* The length of the character at `c`, or 0 if it is cut short, overlong, a surrogate or too big. */
static int utf8_length(const unsigned char *c)
{
    static const unsigned least[] = {0, 0, 0x80, 0x800, 0x10000};
    if (*c < 0xc0 || *c >= 0xf8)
        return *c < 0x80;
    const int length = *c >= 0xf0 ? 4 : *c >= 0xe0 ? 3 : 2;
    unsigned code = *c & (0x7fu >> length);
    for (int i = 1; i < length; i++) {
        if ((c[i] & 0xc0) != 0x80)
            return 0;
        code = code << 6 | (c[i] & 0x3f);
    }
    const bool surrogate = code >= 0xd800 && code <= 0xdfff;
    return code >= least[length] && code <= 0x10ffff && !surrogate ? length : 0;
}

static void quote(FILE *to, const char *text)
{
    fputc('"', to);
    for (const unsigned char *c = (const unsigned char *)text; *c;) {
        const int length = utf8_length(c);
        if (length == 0)
            fprintf(to, "\\\\x%02x", *c);
        else if (*c == '"' || *c == '\\')
            fprintf(to, "\\%c", *c);
        else if (*c < ' ' || *c == 0x7f)
            fprintf(to, "\\u%04x", *c);
        else
            fwrite(c, 1, (size_t)length, to);
        c += length ? length : 1;
    }
    fputc('"', to);
}

static void begin_value(json_writer *json, const char *key)
{
    if (json->depth)
        fprintf(json->to, "%s\n%*s", json->follows_value ? "," : "", 2 * json->depth, "");
    if (key) {
        quote(json->to, key);
        fputs(": ", json->to);
    }
    json->follows_value = true;
}

static void begin_group(json_writer *json, const char *key, char bracket)
{
    begin_value(json, key);
    fputc(bracket, json->to);
    json->depth++;
    json->follows_value = false;
}

static void end_group(json_writer *json, char bracket)
{
    json->depth--;
    if (json->follows_value)
        fprintf(json->to, "\n%*s", 2 * json->depth, "");
    fprintf(json->to, "%c%s", bracket, json->depth ? "" : "\n");
    json->follows_value = true;
}

void json_begin_object(json_writer *json, const char *key)
{
    begin_group(json, key, '{');
}

void json_end_object(json_writer *json)
{
    end_group(json, '}');
}

void json_begin_array(json_writer *json, const char *key)
{
    begin_group(json, key, '[');
}

void json_end_array(json_writer *json)
{
    end_group(json, ']');
}

void json_string(json_writer *json, const char *key, const char *text)
{
    begin_value(json, key);
    if (text)
        quote(json->to, text);
    else
        fputs("null", json->to);
}

void json_integer(json_writer *json, const char *key, long long value)
{
    begin_value(json, key);
    fprintf(json->to, "%lld", value);
}

void json_real(json_writer *json, const char *key, double value)
{
    begin_value(json, key);
    if (isfinite(value))
        fprintf(json->to, "%.6g", value);
    else
        fputs("null", json->to);
}

void json_bool(json_writer *json, const char *key, bool value)
{
    begin_value(json, key);
    fputs(value ? "true" : "false", json->to);
}

void json_null(json_writer *json, const char *key)
{
    json_string(json, key, NULL);
}
