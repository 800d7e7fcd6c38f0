/* Python's threads would pass the GIL around for longer than a piece takes to copy. */
#define _GNU_SOURCE
#include "copier.h"

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum {
    PIECE = 128 * 1024,
    /* A transfer's next chunk comes within microseconds, and waking a thread takes tens. */
    LINGER_NS = 100 * 1000,
};

struct fdhw_copier {
    /* The job. It is read only after claiming a piece, and changes only when all are copied. */
    char *target;
    const char *source;
    size_t size;
    atomic_long unclaimed, unfinished;

    pthread_mutex_t mutex;
    pthread_cond_t wake;
    bool stopping;
    int helpers;
    pthread_t threads[];
};

static int64_t now_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (int64_t)now.tv_sec * 1000000000 + now.tv_nsec;
}

static void copy_pieces(fdhw_copier *self) {
    long left = atomic_load(&self->unclaimed);
    while (left > 0) {
        if (!atomic_compare_exchange_weak(&self->unclaimed, &left, left - 1)) continue;
        size_t start = ((self->size + PIECE - 1) / PIECE - (size_t)left) * PIECE;
        size_t rest = self->size - start;
        memcpy(self->target + start, self->source + start, rest < PIECE ? rest : PIECE);
        atomic_fetch_sub(&self->unfinished, 1);
        left = atomic_load(&self->unclaimed);
    }
}

/* Returns false when it is time to stop. */
static bool await_work(fdhw_copier *self) {
    for (int64_t deadline = now_ns() + LINGER_NS; now_ns() < deadline; sched_yield())
        if (atomic_load(&self->unclaimed)) return true;
    pthread_mutex_lock(&self->mutex);
    while (!self->stopping && !atomic_load(&self->unclaimed))
        pthread_cond_wait(&self->wake, &self->mutex);
    bool stopping = self->stopping;
    pthread_mutex_unlock(&self->mutex);
    return !stopping;
}

static void *help(void *self) {
    while (await_work(self)) copy_pieces(self);
    return NULL;
}

fdhw_copier *fdhw_copier_create(int helpers) {
    fdhw_copier *self = calloc(1, sizeof *self + (size_t)helpers * sizeof(pthread_t));
    if (!self) return NULL;
    pthread_mutex_init(&self->mutex, NULL);
    pthread_cond_init(&self->wake, NULL);
    sigset_t all, before; /* signals belong to the application's own threads */
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    while (self->helpers < helpers &&
           !pthread_create(&self->threads[self->helpers], NULL, help, self))
        pthread_setname_np(self->threads[self->helpers++], "fdhw-copier");
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return self;
}

void fdhw_copier_copy(fdhw_copier *self, uintptr_t target, uintptr_t source, size_t size) {
    long pieces = (long)((size + PIECE - 1) / PIECE);
    self->target = (char *)target;
    self->source = (const char *)source;
    self->size = size;
    atomic_store(&self->unfinished, pieces);
    pthread_mutex_lock(&self->mutex);
    atomic_store(&self->unclaimed, pieces);
    pthread_mutex_unlock(&self->mutex);
    if (pieces > 1) pthread_cond_broadcast(&self->wake);
    copy_pieces(self);
    while (atomic_load(&self->unfinished)) sched_yield();
}

void fdhw_copier_destroy(fdhw_copier *self) {
    pthread_mutex_lock(&self->mutex);
    self->stopping = true;
    pthread_mutex_unlock(&self->mutex);
    pthread_cond_broadcast(&self->wake);
    for (int i = 0; i < self->helpers; i++) pthread_join(self->threads[i], NULL);
    pthread_cond_destroy(&self->wake);
    pthread_mutex_destroy(&self->mutex);
    free(self);
}
