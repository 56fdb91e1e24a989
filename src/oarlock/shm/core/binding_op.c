/* The Python type Op. */
#include "binding.h"

PyTypeObject *op_type;

OpObject *op_new(EngineObject *owner, PyObject *keep, size_t spans) {
    OpObject *self = PyObject_Calloc(1, sizeof(OpObject) + spans * sizeof(Span));
    if (!self) return (OpObject *)PyErr_NoMemory();
    PyObject_Init((PyObject *)self, op_type);
    self->owner = (EngineObject *)Py_NewRef((PyObject *)owner);
    self->keep = Py_NewRef(keep);
    self->op.status = FAILED; /* until it is queued */
    return self;
}

static void op_dealloc(OpObject *self) {
    /* The engine must let go of the memory before its owner does. */
    if (self->op.status == PENDING && !is_inherited(self->owner))
        engine_cancel(&self->owner->engine, &self->op, INTERRUPTED, 0);
    Py_DECREF(self->keep);
    Py_DECREF(self->owner);
    PyObject_Free(self);
    Py_DECREF(op_type);
}

static PyObject *op_wait(OpObject *self, PyObject *args) {
    double seconds;
    int eager;
    if (!PyArg_ParseTuple(args, "dp", &seconds, &eager) || refuse_inherited(self->owner)) return NULL;
    if (self->op.status == PENDING) {
        Py_BEGIN_ALLOW_THREADS
        engine_wait(&self->owner->engine, &self->op, seconds > 0 ? (int64_t)(seconds * 1e9) : 0, eager);
        Py_END_ALLOW_THREADS
    }
    return PyLong_FromLong(self->op.status);
}

static PyObject *op_cancel(OpObject *self, PyObject *args) {
    int state;
    unsigned long long blames;
    if (!PyArg_ParseTuple(args, "iK", &state, &blames) || refuse_inherited(self->owner)) return NULL;
    engine_cancel(&self->owner->engine, &self->op, state, blames);
    Py_RETURN_NONE;
}

static PyObject *op_standing(OpObject *self, PyObject *Py_UNUSED(args)) {
    if (refuse_inherited(self->owner)) return NULL;
    Engine *engine = &self->owner->engine;
    engine_lock(engine);
    unsigned long long missing = engine_missing(engine, &self->op), moves = engine->moves;
    double stalled = engine_stalled_ns(engine, &self->op) * 1e-9;
    int peer = self->op.peer;
    engine_unlock(engine);
    return Py_BuildValue("KdKi", missing, stalled, moves, peer);
}

PyObject *call_as_tuple(const Call *call) {
    return Py_BuildValue("iiiiLi", call->kind, call->dtype, call->reduction, call->root, (long long)call->count,
                         call->parts);
}

static PyObject *op_status(OpObject *self, void *Py_UNUSED(closure)) { return PyLong_FromLong(self->op.status); }
static PyObject *op_call(OpObject *self, void *Py_UNUSED(closure)) { return call_as_tuple(&self->op.call); }
static PyObject *op_offered(OpObject *self, void *Py_UNUSED(closure)) { return call_as_tuple(&self->op.offered); }

static PyObject *op_sequence(OpObject *self, void *Py_UNUSED(closure)) {
    return PyLong_FromUnsignedLongLong(self->op.sequence);
}

static PyMethodDef methods[] = {
    {"wait", (PyCFunction)op_wait, METH_VARARGS, NULL},
    {"cancel", (PyCFunction)op_cancel, METH_VARARGS, NULL},
    {"standing", (PyCFunction)op_standing, METH_NOARGS, NULL},
    {0},
};

static PyGetSetDef attributes[] = {
    {"status", (getter)op_status, NULL, NULL, NULL},
    {"call", (getter)op_call, NULL, NULL, NULL},
    {"offered", (getter)op_offered, NULL, NULL, NULL},
    {"sequence", (getter)op_sequence, NULL, NULL, NULL},
    {0},
};

static PyType_Slot slots[] = {
    {Py_tp_dealloc, op_dealloc},
    {Py_tp_methods, methods},
    {Py_tp_getset, attributes},
    {0},
};

PyType_Spec op_spec = {
    .name = "oarlock.shm._core.Op",
    .basicsize = sizeof(OpObject),
    .flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION,
    .slots = slots,
};
