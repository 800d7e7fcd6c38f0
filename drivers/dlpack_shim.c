/* DLPack's deleters and capsule destructors. As Python callbacks they would crash when an array
 * is dropped during an exception, or is still alive at exit. */
#include <stdlib.h>

#include "dlpack.h"

/* From CPython's stable ABI, so that one build serves every version. */
typedef struct PyObject PyObject;
int Py_IsInitialized(void);
void Py_IncRef(PyObject *object);
void Py_DecRef(PyObject *object);
int PyGILState_Ensure(void);
void PyGILState_Release(int state);
PyObject *PyErr_NoMemory(void);
void PyErr_Fetch(PyObject **type, PyObject **value, PyObject **traceback);
void PyErr_Restore(PyObject *type, PyObject *value, PyObject *traceback);
PyObject *PyCapsule_New(void *pointer, const char *name, void (*destructor)(PyObject *));
int PyCapsule_IsValid(PyObject *capsule, const char *name);
void *PyCapsule_GetPointer(PyObject *capsule, const char *name);
int PyCapsule_SetName(PyObject *capsule, const char *name);

static const char *const UNUSED_NAMES[] = {"dltensor", "dltensor_versioned"};
static const char *const USED_NAMES[] = {"used_dltensor", "used_dltensor_versioned"};

typedef struct {
    union {
        DLManagedTensor legacy;
        DLManagedTensorVersioned versioned;
    } managed;
    int64_t sizes[]; /* the shape, then the strides */
} exported;

/* A consumer may call a deleter on any thread, with or without the GIL. */
static void drop_owner(PyObject *owner) {
    if (!Py_IsInitialized()) return;
    int state = PyGILState_Ensure();
    Py_DecRef(owner);
    PyGILState_Release(state);
}

static void delete_legacy(DLManagedTensor *self) {
    drop_owner(self->manager_ctx);
    free(self);
}

static void delete_versioned(DLManagedTensorVersioned *self) {
    drop_owner(self->manager_ctx);
    free(self);
}

/* Whoever consumes a capsule renames it, and takes over the duty to delete. */
static void delete_unless_consumed(PyObject *capsule) {
    PyObject *type, *value, *traceback;
    PyErr_Fetch(&type, &value, &traceback);
    if (PyCapsule_IsValid(capsule, UNUSED_NAMES[0])) {
        DLManagedTensor *managed = PyCapsule_GetPointer(capsule, UNUSED_NAMES[0]);
        if (managed->deleter) managed->deleter(managed);
    } else if (PyCapsule_IsValid(capsule, UNUSED_NAMES[1])) {
        DLManagedTensorVersioned *managed = PyCapsule_GetPointer(capsule, UNUSED_NAMES[1]);
        if (managed->deleter) managed->deleter(managed);
    }
    PyErr_Restore(type, value, traceback);
}

/* Return a capsule with a copy of `tensor`, which is in C order. It keeps `owner` alive. */
PyObject *fdhw_dlpack_export(PyObject *owner, const DLTensor *tensor, int versioned,
                             uint64_t flags) {
    exported *self = calloc(1, sizeof *self + 2 * (size_t)tensor->ndim * sizeof(int64_t));
    if (!self) return PyErr_NoMemory();
    DLTensor copy = *tensor;
    copy.shape = self->sizes;
    copy.strides = self->sizes + copy.ndim;
    int64_t stride = 1;
    for (int axis = copy.ndim - 1; axis >= 0; axis--) {
        copy.shape[axis] = tensor->shape[axis];
        copy.strides[axis] = stride;
        if (copy.shape[axis]) stride *= copy.shape[axis];
    }
    if (versioned)
        self->managed.versioned =
            (DLManagedTensorVersioned){{1, 1}, owner, delete_versioned, flags, copy};
    else
        self->managed.legacy = (DLManagedTensor){copy, owner, delete_legacy};
    PyObject *capsule = PyCapsule_New(self, UNUSED_NAMES[versioned != 0], delete_unless_consumed);
    if (capsule)
        Py_IncRef(owner);
    else
        free(self);
    return capsule;
}

/* Return the managed tensor in an unconsumed capsule of this kind, or null. */
void *fdhw_dlpack_peek(PyObject *capsule, int versioned) {
    const char *name = UNUSED_NAMES[versioned != 0];
    return PyCapsule_IsValid(capsule, name) ? PyCapsule_GetPointer(capsule, name) : NULL;
}

/* Consume `capsule`, and return an object that calls the producer's deleter when it dies. */
PyObject *fdhw_dlpack_consume(PyObject *capsule, int versioned) {
    const char *name = UNUSED_NAMES[versioned != 0];
    void *managed = PyCapsule_GetPointer(capsule, name);
    PyObject *owner = managed ? PyCapsule_New(managed, name, delete_unless_consumed) : NULL;
    if (owner) PyCapsule_SetName(capsule, USED_NAMES[versioned != 0]);
    return owner;
}
