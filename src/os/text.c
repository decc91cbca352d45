#include "os/text.h"

#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>

size_t text_character_length(const char *text)
{
    const unsigned char *bytes = (const unsigned char *)text;
    if (bytes[0] < 0xC2 || bytes[0] > 0xF4) {
        return bytes[0] < 0x80;
    }
    size_t length = (size_t)__builtin_clz(~((unsigned)bytes[0] << 24));
    uint32_t code = bytes[0] & (0x7FU >> length);
    for (size_t i = 1; i < length; i++) {
        if ((bytes[i] & 0xC0) != 0x80) {
            return 0;
        }
        code = code << 6 | (bytes[i] & 0x3FU);
    }
    static const uint32_t least[] = {0, 0, 0x80, 0x800, 0x10000};
    bool surrogate = code >= 0xD800 && code <= 0xDFFF;
    return code >= least[length] && code <= 0x10FFFF && !surrogate ? length : 0;
}

static bool is_control(const unsigned char *bytes)
{
    return bytes[0] < ' ' || bytes[0] == 0x7F || (bytes[0] == 0xC2 && bytes[1] < 0xA0);
}

struct label label_of(const char *name)
{
    struct label label;
    size_t size = 0;
    while (*name && size + sizeof "\\x00..." <= sizeof label.text) {
        size_t length = text_character_length(name);
        if (length == 0 || is_control((const unsigned char *)name)) {
            size += (size_t)sprintf(label.text + size, *name == '\n' ? "\\n" : "\\x%02X",
                                    (unsigned char)*name);
            name++;
        } else {
            memcpy(label.text + size, name, length);
            size += length;
            name += length;
        }
    }
    memcpy(label.text + size, "...", sizeof "...");
    label.text[size + (*name ? 3 : 0)] = '\0';
    return label;
}
