#include "c/wire_model.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    if (size > 0) {
        wire_model_run(data, size);
    }
    return 0;
}
