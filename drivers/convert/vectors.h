/* The vector types of a file that has defined LANES, and TARGET for its functions' attribute. */
#include <string.h>

#include "kernels.h"

#define INLINE static inline TARGET __attribute__((always_inline))

typedef float floats __attribute__((vector_size(4 * LANES)));
typedef int32_t ints __attribute__((vector_size(4 * LANES)));
typedef uint32_t words __attribute__((vector_size(4 * LANES)));

enum { MAGNITUDE = 0x7fffffff, INFINITE = 0x7f800000 }; /* in a float32's bits */

/* Read or write a value at any address. */
#define LOAD(type, address) ({ type read; memcpy(&read, address, sizeof read); read; })
#define STORE(address, value) ({ __auto_type it = value; memcpy(address, &it, sizeof it); })

INLINE floats all(float value) { return value - (floats){0}; }
INLINE ints magnitude(floats x) { return (ints)x & MAGNITUDE; }
INLINE floats to_floats(ints x) { return __builtin_convertvector(x, floats); }
