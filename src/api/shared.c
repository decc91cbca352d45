/* Arrays and shared userdata. A handle to either is the object itself. */
#include "api/api.h"

#include "shared/region.h"
#include "shared/userdata.h"

_Static_assert((int)TIDEPOOL_F64 == (int)REGION_F64 && (int)TIDEPOOL_U8 == (int)REGION_U8,
               "an element is a kind of region");

tidepool_status tidepool_array_create(tidepool_array **array, tidepool_element type, size_t length)
{
    if (!array || (*array = NULL, (unsigned)type > TIDEPOOL_U8)) {
        return api_invalid("array is NULL, or type is not a tidepool_element");
    }
    *array = (tidepool_array *)array_create((enum region_kind)type, length);
    return *array ? TIDEPOOL_OK : api_refused(REFUSED_NO_MEMORY);
}

void *tidepool_array_data(tidepool_array *array)
{
    return array ? ((struct region *)array)->bytes : NULL;
}

tidepool_element tidepool_array_type(tidepool_array *array)
{
    return (tidepool_element)(array ? ((struct region *)array)->form.kind : 0);
}

size_t tidepool_array_length(tidepool_array *array)
{
    return array ? array_length((struct region *)array) : 0;
}

tidepool_array *tidepool_array_retain(tidepool_array *array)
{
    if (array) {
        region_retain(array);
    }
    return array;
}

void tidepool_array_release(tidepool_array *array)
{
    region_release(array);
}

tidepool_status tidepool_userdata_create(tidepool_userdata **userdata, const char *type,
                                         size_t size, void (*destroy)(void *memory))
{
    if (!userdata || (*userdata = NULL, !type)) {
        return api_invalid("userdata or type is NULL");
    }
    *userdata = (tidepool_userdata *)userdata_create(type, size, destroy);
    return *userdata ? TIDEPOOL_OK : api_refused(REFUSED_NO_MEMORY);
}

void *tidepool_userdata_memory(tidepool_userdata *userdata, const char *type)
{
    struct userdata *own = (struct userdata *)userdata;
    return own && type && strcmp(own->type, type) == 0 ? own->memory : NULL;
}

tidepool_userdata *tidepool_userdata_retain(tidepool_userdata *userdata)
{
    if (userdata) {
        userdata_type.retain(userdata);
    }
    return userdata;
}

void tidepool_userdata_release(tidepool_userdata *userdata)
{
    if (userdata) {
        userdata_type.release(userdata);
    }
}
