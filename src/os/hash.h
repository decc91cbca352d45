/* Fast mixing for hash tables and seeds. Not for cryptography. */
#pragma once

#include <stdint.h>
#include <string.h>

#define GOLDEN_RATIO UINT64_C(0x9E3779B97F4A7C15)

static inline uint64_t hash_mix(uint64_t word)
{
#ifdef __SIZEOF_INT128__
    __uint128_t product = (__uint128_t)word * GOLDEN_RATIO;
    return (uint64_t)(product >> 64) ^ (uint64_t)product;
#else
    uint64_t product = (word ^ word >> 32) * GOLDEN_RATIO;
    return product ^ product >> 32;
#endif
}

/* Two rounds, so that a sum of such hashes tells apart sets of pairs that differ only a little. */
static inline uint64_t hash_pair(uint64_t one, uint64_t other)
{
    const uint64_t second_odd = UINT64_C(0xD6E8FEB86659FD93);
#ifdef __SIZEOF_INT128__
    __uint128_t product = (__uint128_t)(one ^ GOLDEN_RATIO) * (other ^ second_odd);
    product =
        (__uint128_t)((uint64_t)product ^ GOLDEN_RATIO) * ((uint64_t)(product >> 64) ^ second_odd);
    return (uint64_t)(product >> 64) ^ (uint64_t)product;
#else
    return hash_mix(hash_mix(hash_mix(hash_mix(one ^ second_odd)) ^ other));
#endif
}

static inline uint64_t hash_seeded(uint64_t seed, const char *bytes, size_t size)
{
    uint64_t hash = seed + size;
    uint64_t word;
    for (; size >= sizeof word; bytes += sizeof word, size -= sizeof word) {
        memcpy(&word, bytes, sizeof word);
        hash = hash_mix(hash ^ word);
    }
    word = 0;
    memcpy(&word, bytes, size);
    return hash_mix(hash ^ word);
}

static inline uint64_t hash_bytes(const char *bytes, size_t size)
{
    return hash_seeded(0, bytes, size);
}
