/* The driver's graphs, and the user objects that they keep alive. */
#include "cuda/clients.h"

enum { MOVE = 1 };

typedef struct {
    void *data;
    cudaHostFn_t destroy;
    uint64_t references;
} user_object_t;

/* References that a graph or an executable graph has. */
typedef struct claim {
    struct claim *next;
    const void *holder, *object;
    unsigned count;
} claim_t;

static const stub_kind_t USER_OBJECT = {"user object", STUB_HANDLE, false, NULL};
static claim_t *claims;

void reset_user_objects(void) {
    for (claim_t *each; (each = claims); free(each)) claims = each->next;
}

static void add_claim(const void *holder, const void *object, unsigned count) {
    claim_t *claim = zeroed(sizeof *claim);
    *claim = (claim_t){claims, holder, object, count};
    claims = claim;
}

static void change_count(stub_call_t *call, const void *handle, int64_t change) {
    stub_object_t *object = stub_get(call, &USER_OBJECT, (uintptr_t)handle);
    user_object_t *self = object ? object->data : NULL;
    if (!self || (int64_t)self->references + change < 0) {
        answer(call, cudaErrorInvalidValue);
    } else if (!(self->references += (uint64_t)change)) {
        user_object_t last = *self;
        stub_free(call, object);
        stub_unlock();
        last.destroy(last.data);
        stub_lock();
    }
}

/* Drops up to `count` of a holder's references to `object`, or to every object if that is NULL. */
static void drop_claims(stub_call_t *call, const void *holder, const void *object, uint64_t count) {
    for (claim_t **link = &claims, *claim; count && (claim = *link);) {
        if (claim->holder != holder || (object && claim->object != object)) {
            link = &claim->next;
            continue;
        }
        const void *released = claim->object;
        unsigned dropped = claim->count < count ? claim->count : (unsigned)count;
        count -= dropped;
        if (!(claim->count -= dropped)) {
            *link = claim->next;
            free(claim);
        }
        change_count(call, released, -(int64_t)dropped);
        link = &claims; /* a destructor lets other calls in */
    }
}

cudaError_t cuUserObjectCreate(void **place, void *data, cudaHostFn_t destroy, unsigned count) {
    CUDA_CALL(call, "count=%u", count);
    if (call.status || !place || !destroy || !count) return answer(&call, cudaErrorInvalidValue);
    stub_object_t *object = stub_new(&call, &USER_OBJECT, 0, sizeof(user_object_t));
    if (!object) return answer(&call, cudaErrorMemoryAllocation);
    object->internal = true;
    *(user_object_t *)object->data = (user_object_t){data, destroy, count};
    return GIVE(&call, place, (void *)(uintptr_t)object->address);
}

cudaError_t cuUserObjectRetain(void *object, unsigned count) {
    CUDA_CALL(call, "object=%p count=%u", object, count);
    change_count(&call, object, count);
    return (cudaError_t)call.status;
}

cudaError_t cuUserObjectRelease(void *object, unsigned count) {
    CUDA_CALL(call, "object=%p count=%u", object, count);
    change_count(&call, object, -(int64_t)count);
    return (cudaError_t)call.status;
}

cudaError_t cuGraphRetainUserObject(cudaGraph_t graph, void *object, unsigned count,
                                    unsigned flags) {
    CUDA_CALL(call, "graph=%p object=%p count=%u", (void *)graph, object, count);
    change_count(&call, object, flags & MOVE ? 0 : count);
    if (!call.status) add_claim(graph, object, count);
    return (cudaError_t)call.status;
}

cudaError_t cuGraphReleaseUserObject(cudaGraph_t graph, void *object, unsigned count) {
    CUDA_CALL(call, "graph=%p object=%p count=%u", (void *)graph, object, count);
    if (!object) return answer(&call, cudaErrorInvalidValue);
    drop_claims(&call, graph, object, count);
    return (cudaError_t)call.status;
}

cudaError_t cuGraphInstantiateWithFlags(cudaGraphExec_t *place, cudaGraph_t graph,
                                        unsigned long long flags) {
    cudaError_t status = AS("cuGraphInstantiate", cudaGraphInstantiate(place, graph, flags));
    STUB_QUIET_CALL(&stub, call, "cuGraphInstantiate");
    for (const claim_t *each = claims; each && !status; each = each->next) {
        if (each->holder != graph) continue;
        change_count(&call, each->object, each->count);
        add_claim(*place, each->object, each->count);
    }
    return status;
}

typedef struct {
    uint64_t flags;
    cudaStream_t upload_stream;
    void *failed_node;
    int failed;
} instantiation_t;

cudaError_t cuGraphInstantiateWithParams(cudaGraphExec_t *place, cudaGraph_t graph,
                                         instantiation_t *given) {
    if (!given) return cudaErrorInvalidValue;
    cudaError_t status = cuGraphInstantiateWithFlags(place, graph, given->flags);
    given->failed_node = NULL;
    given->failed = status != cudaSuccess;
    return status;
}

static cudaError_t let_go(const char *function, const void *holder, cudaError_t status) {
    STUB_QUIET_CALL(&stub, call, function);
    drop_claims(&call, holder, NULL, UINT64_MAX);
    return status;
}

cudaError_t cuGraphDestroy(cudaGraph_t graph) {
    return let_go(__func__, graph, AS(__func__, cudaGraphDestroy(graph)));
}

cudaError_t cuGraphExecDestroy(cudaGraphExec_t graph) {
    return let_go(__func__, graph, AS(__func__, cudaGraphExecDestroy(graph)));
}
