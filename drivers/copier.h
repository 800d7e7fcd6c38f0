/* memcpy on several threads. One core copies at a tenth of the speed of a GPU's link. */
#ifndef FDHW_COPIER_H
#define FDHW_COPIER_H

#include <stddef.h>
#include <stdint.h>

typedef struct fdhw_copier fdhw_copier;

/* Start up to `helpers` threads. Returns null if there is no memory. */
fdhw_copier *fdhw_copier_create(int helpers);

/* Copy between ranges that do not overlap. The caller takes part. One call at a time. */
void fdhw_copier_copy(fdhw_copier *copier, uintptr_t target, uintptr_t source, size_t size);

void fdhw_copier_destroy(fdhw_copier *copier);

#endif
