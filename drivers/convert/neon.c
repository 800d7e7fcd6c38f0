/* aarch64, where every CPU has NEON. */
#ifdef __aarch64__
#define LANES 4
#define TARGET
#include "vectors.h"

#include <arm_neon.h>

INLINE uint8x8_t load_32(const char *source) { return vcreate_u8(LOAD(uint32_t, source)); }

INLINE ints load_int8(const char *source) {
    return (ints)vmovl_s16(vget_low_s16(vmovl_s8((int8x8_t)load_32(source))));
}
INLINE ints load_uint8(const char *source) {
    return (ints)vmovl_u16(vget_low_u16(vmovl_u8(load_32(source))));
}
INLINE ints load_int16(const char *source) { return (ints)vmovl_s16(LOAD(int16x4_t, source)); }
INLINE ints load_uint16(const char *source) { return (ints)vmovl_u16(LOAD(uint16x4_t, source)); }
INLINE floats load_float16(const char *source) {
    return (floats)vcvt_f32_f16(LOAD(float16x4_t, source));
}

INLINE void store_low8(char *target, ints x) {
    int16x4_t halves = vmovn_s32((int32x4_t)x);
    STORE(target, vget_lane_u32((uint32x2_t)vmovn_s16(vcombine_s16(halves, halves)), 0));
}
INLINE void store_low16(char *target, ints x) { STORE(target, vmovn_s32((int32x4_t)x)); }
INLINE void store_float16(char *target, floats x) { STORE(target, vcvt_f16_f32((float32x4_t)x)); }

INLINE floats clamp(floats x, floats low, floats high) {
    return (floats)vminnmq_f32(vmaxnmq_f32((float32x4_t)x, (float32x4_t)low), (float32x4_t)high);
}

INLINE floats multiply_add(floats x, floats y, floats z) {
    return (floats)vfmaq_f32((float32x4_t)z, (float32x4_t)x, (float32x4_t)y);
}

#include "loops.h"

#define SPLIT(bits)                                                                                \
    ({                                                                                             \
        __auto_type three = vld3q_u##bits((const void *)(pixels + 3 * done));                      \
        STORE(first + done, three.val[0]);                                                         \
        STORE(second + done, three.val[1]);                                                        \
        STORE(third + done, three.val[2]);                                                         \
    })

#define MERGE(bits, lanes)                                                                         \
    ({                                                                                             \
        typedef uint##bits##x##lanes##_t one;                                                      \
        uint##bits##x##lanes##x3_t three = {                                                       \
            {LOAD(one, first + done), LOAD(one, second + done), LOAD(one, third + done)}};         \
        vst3q_u##bits((void *)(pixels + 3 * done), three);                                         \
    })

INLINE size_t split(char *const planes[3], const char *pixels, size_t count, size_t size) {
    char *first = planes[0], *second = planes[1], *third = planes[2];
    size_t done = 0;
    for (; done + 16 <= count * size; done += 16) {
        if (size == 1) SPLIT(8);
        else if (size == 2) SPLIT(16);
        else if (size == 4) SPLIT(32);
        else SPLIT(64);
    }
    return done / size;
}

INLINE size_t merge(char *pixels, char *const planes[3], size_t count, size_t size) {
    const char *first = planes[0], *second = planes[1], *third = planes[2];
    size_t done = 0;
    for (; done + 16 <= count * size; done += 16) {
        if (size == 1) MERGE(8, 16);
        else if (size == 2) MERGE(16, 8);
        else if (size == 4) MERGE(32, 4);
        else MERGE(64, 2);
    }
    return done / size;
}

static size_t neon_split(char *const planes[3], const char *pixels, size_t count, size_t size) {
    return WITH_CONSTANT_SIZE(split, size, planes, pixels, count);
}

static size_t neon_merge(char *pixels, char *const planes[3], size_t count, size_t size) {
    return WITH_CONSTANT_SIZE(merge, size, pixels, planes, count);
}

const fdhw_kernels neon_kernels = {.name = "neon", .split = neon_split, .merge = neon_merge, LOOPS};
#endif
