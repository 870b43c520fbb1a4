// Loads and stores of f32, f16 and bf16 elements as floats, and the prescale of a token.
#pragma once

#include "instructions.cuh"
#include "interface.h"

DEVICE constexpr uint32_t size_of(uint32_t type) { return type == TYPE_F32 ? 4 : 2; }

DEVICE uint32_t lane_index() { return threadIdx.x % LANES; }

// The compiler keeps a broadcast value in a uniform register.
DEVICE uint32_t warp_index() { return warp_read(threadIdx.x / LANES, 0); }

DEVICE float2 to_floats(uint32_t type, uint32_t word) {
    if (type == TYPE_F16) return half2_to_floats(word);
    return {as_float(word << 16), as_float(word & 0xffff0000)};
}

DEVICE uint32_t to_word(uint32_t type, float low, float high) {
    return type == TYPE_F16 ? floats_to_half2(low, high) : floats_to_bfloat2(low, high);
}

DEVICE float load_element(uint32_t type, const char *row, uint32_t index) {
    if (type == TYPE_F32) return ((const float *)row)[index];
    return to_floats(type, ((const uint16_t *)row)[index]).x;
}

DEVICE void store_element(uint32_t type, char *row, uint32_t index, float value) {
    if (type == TYPE_F32)
        ((float *)row)[index] = value;
    else
        ((uint16_t *)row)[index] = to_word(type, value, 0);
}

// In the widest loads that BYTES allows, to which `place` must be aligned.
template <uint32_t BYTES> DEVICE void load_words(uint32_t *words, const char *place) {
    if constexpr (BYTES > 16) {
        load_words<16>(words, place);
        load_words<BYTES - 16>(words + 4, place + 16);
    } else if constexpr (BYTES == 16) {
        uint4 four = *(const uint4 *)place;
        words[0] = four.x, words[1] = four.y, words[2] = four.z, words[3] = four.w;
    } else if constexpr (BYTES == 8) {
        uint2 two = *(const uint2 *)place;
        words[0] = two.x, words[1] = two.y;
    } else if constexpr (BYTES == 4) {
        words[0] = *(const uint32_t *)place;
    } else if constexpr (BYTES == 2) {
        words[0] = *(const uint16_t *)place;
    }
}

// COUNT elements of a row from `first`, with zeros for those from `end` on. If they are ALIGNED,
// they lie at a multiple of their size or of 16 bytes, and `end` is a multiple of COUNT.
template <uint32_t TYPE, bool ALIGNED, uint32_t COUNT> struct Elements {
    static constexpr uint32_t BYTES = COUNT * size_of(TYPE);
    uint32_t words[ALIGNED ? BYTES / 4 : COUNT];

    // This only starts the loads, so that a thread can have several runs in flight.
    DEVICE void load(const char *row, uint32_t first, uint32_t end) {
        UNROLLED_FOR (uint32_t &word : words) word = 0;
        if constexpr (ALIGNED) {
            if (first < end) load_words<BYTES>(words, row + (uint64_t)first * size_of(TYPE));
        } else {
            UNROLLED_FOR (uint32_t i = 0; i < COUNT; i++)
                if (first + i < end) words[i] = as_bits(load_element(TYPE, row, first + i));
        }
    }

    DEVICE float operator[](uint32_t i) const {
        if (!ALIGNED || TYPE == TYPE_F32) return as_float(words[i]);
        float2 two = to_floats(TYPE, words[i / 2]);
        return i % 2 ? two.y : two.x;
    }

    // A NaN does not count.
    DEVICE float amax() const {
        float largest = 0;
        UNROLLED_FOR (uint32_t i = 0; i < COUNT; i++) largest = fmaxf(largest, fabsf((*this)[i]));
        return largest;
    }

    // The prescale is 1 if the type stays.
    DEVICE uint4 to_16_bits(uint32_t type, float prescale) const {
        static_assert(COUNT == 8);
        if (ALIGNED && type == TYPE) return {words[0], words[1], words[2], words[3]};
        uint32_t out[4];
        UNROLLED_FOR (uint32_t i = 0; i < 4; i++)
            out[i] = to_word(type, (*this)[2 * i] * prescale, (*this)[2 * i + 1] * prescale);
        return {out[0], out[1], out[2], out[3]};
    }
};

// The power of two that brings `amax` between 2^14 and 2^15, the top of f16's range, as far as it
// and its reciprocal are normal floats.
DEVICE float prescale_for(float amax) {
    return as_float((2 * 127 + 14 - max(as_bits(amax) >> 23, 15U)) << 23);
}

// The reciprocal of a prescale. That of 0, which a band has until it is written, is finite.
DEVICE float unscale_of(float prescale) { return as_float(0x7f000000 - as_bits(prescale)); }

// The largest of all threads' values, none of which is negative. It uses a word of shared memory
// for each warp.
DEVICE float block_max(float value) {
    uint32_t *warps = (uint32_t *)shared_memory(), largest = warp_max(as_bits(value));
    if (lane_index() == 0) warps[threadIdx.x / LANES] = largest;
    block_sync();
    return as_float(warp_max(lane_index() < blockDim.x / LANES ? warps[lane_index()] : 0));
}

// ---- Items ----

struct Item {
    uint32_t batch, token;
};

DEVICE uint32_t divide(uint32_t value, pm_cuda_divisor by) {
    return (uint32_t)((uint64_t)(2 * value) * by.multiplier >> 32) >> by.shift;
}

DEVICE Item split_item(const pm_cuda_arguments &args, uint32_t item) {
    uint32_t batch = divide(item, args.by_n);
    return {batch, item - batch * args.n};
}

DEVICE char *row_of(const pm_cuda_rows &rows, uint32_t type, Item item) {
    uint64_t at = (uint64_t)item.batch * rows.batch_stride + (uint64_t)item.token * rows.row_stride;
    return global<char>(rows.address + at * size_of(type));
}

// The matrix that an item's id names, or else the count of matrices.
DEVICE uint32_t expert_of(const pm_cuda_arguments &args, uint32_t index) {
    Item item = split_item(args, index);
    uint64_t at = (uint64_t)item.token * args.ids.row_stride + item.batch;
    return min(global<uint32_t>(args.ids.address)[at], args.matrices);
}

DEVICE float factor_of(const pm_cuda_part &part, uint32_t matrix) {
    if (!part.factors.address) return part.factor;
    return *(const float *)row_of(part.factors, TYPE_F32, {0, matrix});
}
