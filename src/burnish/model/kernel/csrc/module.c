/* The Python binding. Tensors arrive as addresses and strides, which the Python side has checked. */
#include <Python.h>
#include <pthread.h>
#include <stdlib.h>

#include "call.h"
#include "gemm.h"
#include "variants.h"

/* A binding that is made of one Work returns its call as bytes, which `play` makes again. */
static PyObject *perform(const Call *call, int threads, ptrdiff_t floats) {
    Py_BEGIN_ALLOW_THREADS
    run_call(call, threads, floats);
    Py_END_ALLOW_THREADS
    return PyBytes_FromStringAndSize((const char *)call, sizeof *call);
}

/* Holds each calling thread's scratch space, so that no product pays for page faults. */
static pthread_key_t scratch_key;

static float *thread_scratch(void) {
    float *scratch = pthread_getspecific(scratch_key);
    if (scratch) return scratch;
    scratch = aligned_alloc(64, SCRATCH_FLOATS * sizeof(float));
    if (scratch && pthread_setspecific(scratch_key, scratch) == 0) return scratch;
    free(scratch);
    return NULL;
}

static bool read_integers(PyObject *const *args, Py_ssize_t given, Py_ssize_t *values, Py_ssize_t expected) {
    if (given != expected) {
        PyErr_Format(PyExc_TypeError, "expected %zd arguments, got %zd", expected, given);
        return false;
    }
    for (Py_ssize_t i = 0; i < given; i++)
        if ((values[i] = PyLong_AsSsize_t(args[i])) == -1 && PyErr_Occurred()) return false;
    return true;
}

/* The arguments of both products. gemm_int16 has before them whether to go Winograd's way, and the rounded b or 0. */
enum { LANES, THREADS, ROWS, COLUMNS, DEPTH, A, A_ROW, A_COLUMN, B, B_ROW, B_COLUMN, C, C_ROW, ADD, COUNT };

static bool read_product(const Py_ssize_t *v, Product *product) {
    const Py_ssize_t lanes = v[LANES];
    if ((lanes != 8 && lanes != 16) || lanes > widest_lanes())
        return PyErr_Format(PyExc_ValueError, "this CPU has no kernel with %zd lanes", lanes);
    if (!v[A] || !v[B] || !v[C]) return PyErr_Format(PyExc_ValueError, "a tensor in the product has no storage");
    *product = (Product){
        .rows = v[ROWS], .columns = v[COLUMNS], .depth = v[DEPTH],
        .a = {(const float *)v[A], v[A_ROW], v[A_COLUMN]},
        .b = {(const float *)v[B], v[B_ROW], v[B_COLUMN]},
        .c = (float *)v[C], .c_stride = v[C_ROW], .accumulate = v[ADD],
    };
    return true;
}

static PyObject *gemm(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    Py_ssize_t v[COUNT];
    Product product;
    if (!read_integers(args, count, v, COUNT) || !read_product(v, &product)) return NULL;
    float *scratch = thread_scratch();
    if (!scratch) return PyErr_NoMemory();
    Py_BEGIN_ALLOW_THREADS
    (v[LANES] == 16 ? gemm_avx512 : gemm_avx2)(product, scratch, (int)v[THREADS]);
    Py_END_ALLOW_THREADS
    Py_RETURN_NONE;
}

static PyObject *bound_gemm_int16(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    Py_ssize_t v[2 + COUNT];
    Product product;
    if (!read_integers(args, count, v, 2 + COUNT) || !read_product(v + 2, &product)) return NULL;
    const RoundedProduct r = {product, strips_for(v[2 + LANES], v[0]), (const Words *)v[1]};
    return perform(&(Call){gemm_int16, {r}}, (int)v[2 + THREADS], PTRDIFF_MAX);
}

/* Whether to go Winograd's way, and then each product's arguments. */
static PyObject *bound_gemm_stacked(PyObject *module, PyObject *const *args, Py_ssize_t count) {
    Py_ssize_t v[1 + MOST_STACKED * COUNT];
    Stacked s = {.count = Py_MAX(1, Py_MIN(count / COUNT, MOST_STACKED))};
    if (!read_integers(args, count, v, 1 + s.count * COUNT)) return NULL;
    for (int i = 0; i < s.count; i++)
        if (!read_product(v + 1 + i * COUNT, s.products + i)) return NULL;
    Py_BEGIN_ALLOW_THREADS
    gemm_stacked(strips_for(v[1 + LANES], v[0]), &s, (int)v[1 + THREADS]);
    Py_END_ALLOW_THREADS
    Py_RETURN_NONE;
}

static PyObject *rounded_bytes(PyObject *module, PyObject *args) {
    Py_ssize_t columns, depth;
    if (!PyArg_ParseTuple(args, "nn", &columns, &depth)) return NULL;
    return PyLong_FromSsize_t((columns + INT16_PANEL - 1) / INT16_PANEL * panel_words(depth) * sizeof(Words));
}

static PyObject *rounded_row_bytes(PyObject *module, PyObject *number) {
    const Py_ssize_t size = PyLong_AsSsize_t(number);
    return PyErr_Occurred() ? NULL : PyLong_FromSsize_t(row_words(size) * sizeof(Words));
}

/* A converter for PyArg_ParseTuple. */
static int address(PyObject *number, void *pointer) {
    *(void **)pointer = PyLong_AsVoidPtr(number);
    if (*(void **)pointer) return 1;
    if (!PyErr_Occurred()) PyErr_SetString(PyExc_ValueError, "a tensor has no storage");
    return 0;
}

static int address_or_null(PyObject *number, void *pointer) {
    *(void **)pointer = PyLong_AsVoidPtr(number);
    return !PyErr_Occurred();
}

#define AT(pointer) address, &(pointer)
#define IF_ANY(pointer) address_or_null, &(pointer)
#define BINDING(name) static PyObject *bound_##name(PyObject *module, PyObject *args)
#define READ(format, ...) \
    int threads;          \
    if (!PyArg_ParseTuple(args, "i" format, &threads, __VA_ARGS__)) return NULL

BINDING(round_weight) {
    int by_winograd;
    ptrdiff_t lanes, columns, depth;
    Matrix b;
    Words *rounded;
    READ("pnnnnnO&O&", &by_winograd, &lanes, &columns, &depth, &b.column_stride, &b.row_stride, AT(b.data),
         AT(rounded));
    round_operand(strips_for(lanes, by_winograd), rounded, b, depth, columns, threads);
    Py_RETURN_NONE;
}

BINDING(play) {
    PyObject *calls;
    READ("S", &calls);
    const Call *first = (const Call *)PyBytes_AsString(calls);
    const ptrdiff_t count = PyBytes_Size(calls) / sizeof(Call);
    Py_BEGIN_ALLOW_THREADS
    run_calls(first, count, threads);
    Py_END_ALLOW_THREADS
    Py_RETURN_NONE;
}

BINDING(normalise) {
    Norm n;
    READ("nnffO&O&O&", &n.rows, &n.size, &n.offset, &n.epsilon, AT(n.x), AT(n.weight), AT(n.y));
    return perform(&(Call){normalise, {.norm = n}}, threads, n.rows * n.size);
}

BINDING(normalise_backward) {
    Norm n;
    int is_branch;
    float *grad_x, *grad_weight;
    READ("nnffpO&O&O&O&O&", &n.rows, &n.size, &n.offset, &n.epsilon, &is_branch, AT(n.x), AT(n.weight), AT(n.y),
         AT(grad_x), AT(grad_weight));
    if (!normalise_backward(n, grad_x, is_branch, grad_weight, threads)) return PyErr_NoMemory();
    Py_RETURN_NONE;
}

BINDING(add) {
    Sum s;
    READ("nO&O&O&", &s.size, AT(s.x), AT(s.y), AT(s.out));
    return perform(&(Call){add, {.sum = s}}, threads, s.size);
}

BINDING(gate) {
    ptrdiff_t lanes;
    Gate g;
    READ("nnO&O&O&", &lanes, &g.size, AT(g.gate), AT(g.up), AT(g.y));
    return perform(&(Call){wide(lanes, g.size)->gate, {.gate = g}}, threads, g.size);
}

BINDING(gate_backward) {
    ptrdiff_t lanes;
    Gate g;
    READ("nnO&O&O&O&O&", &lanes, &g.size, AT(g.gate), AT(g.up), AT(g.y), AT(g.grad_gate), AT(g.grad_up));
    return perform(&(Call){wide(lanes, g.size)->gate_backward, {.gate = g}}, threads, g.size);
}

BINDING(kept_gate_backward) {
    ptrdiff_t lanes;
    KeptGate g;
    READ("nnnO&O&O&O&O&O&O&O&", &lanes, &g.rows, &g.size, AT(g.kept[0]), AT(g.kept[1]), AT(g.fresh[0]), AT(g.fresh[1]),
         AT(g.slots), AT(g.y), AT(g.grad_gate), AT(g.grad_up));
    return perform(&(Call){wide(lanes, g.size)->kept_gate_backward, {.kept_gate = g}}, threads, g.rows * g.size);
}

BINDING(rotate) {
    Rotation r;
    READ("nnnnnpO&O&O&O&", &r.tokens, &r.heads, &r.size, &r.token_stride, &r.head_stride, &r.transposed, AT(r.x),
         AT(r.cos), AT(r.sin), AT(r.y));
    return perform(&(Call){rotate, {.rotation = r}}, threads, r.tokens * r.heads * r.size);
}

BINDING(summarise_softmax) {
    ptrdiff_t lanes;
    Softmax s;
    READ("nnnfO&O&", &lanes, &s.rows, &s.size, &s.temperature, AT(s.logits), AT(s.summary));
    return perform(&(Call){wide(lanes, ANY_SIZE)->summarise_softmax, {.softmax = s}}, threads, s.rows * s.size);
}

BINDING(scale_softmax) {
    ptrdiff_t lanes;
    Softmax s;
    READ("nnnfO&O&O&O&", &lanes, &s.rows, &s.size, &s.temperature, AT(s.logits), AT(s.summary), AT(s.factors),
         AT(s.out));
    return perform(&(Call){wide(lanes, ANY_SIZE)->scale_softmax, {.softmax = s}}, threads, s.rows * s.size);
}

BINDING(diverge) {
    ptrdiff_t lanes;
    Divergence d;
    READ("nnnfpO&O&O&", &lanes, &d.rows, &d.size, &d.temperature, &d.is_reverse, AT(d.logits), AT(d.fixed),
         AT(d.summary));
    return perform(&(Call){wide(lanes, ANY_SIZE)->diverge, {.divergence = d}}, threads, d.rows * d.size);
}

BINDING(attend_decoding) {
    ptrdiff_t lanes;
    Decoding d;
    READ("nnnnnnnnnfO&O&O&O&O&O&O&O&", &lanes, &d.rows, &d.key_heads, &d.repeats, &d.size, &d.page, &d.lengths_stride,
         &d.table_stride, &d.window, &d.scale, AT(d.query), AT(d.key), AT(d.value), AT(d.keys), AT(d.values),
         AT(d.lengths), AT(d.table), AT(d.out));
    return perform(&(Call){wide(lanes, d.size)->attend_decoding, {.decoding = d}}, threads, PTRDIFF_MAX);
}

static PyObject *keep(Work *work, PyObject *args) {
    Keeping k;
    READ("nnpO&O&O&", &k.count, &k.size, &k.scatter, AT(k.rows), AT(k.kept), AT(k.slots));
    return perform(&(Call){work, {.keeping = k}}, threads, k.count * k.size);
}

BINDING(copy_rows) { return keep(copy_rows, args); }
BINDING(copy_rounded_rows) { return keep(copy_rounded_rows, args); }

BINDING(recall_rows) {
    Recalling r;
    READ("nnO&O&O&O&O&O&", &r.count, &r.size, IF_ANY(r.fresh), IF_ANY(r.onto), IF_ANY(r.kept[1]), AT(r.kept[0]),
         AT(r.slots), AT(r.rows));
    return perform(&(Call){recall_rows, {.recalling = r}}, threads, r.count * r.size);
}

BINDING(unpack_blocks) {
    ptrdiff_t blocks;
    unsigned char *packed;
    float *scales, *levels, *out;
    READ("nO&O&O&O&", &blocks, AT(packed), AT(scales), AT(levels), AT(out));
    unpack_blocks(blocks, packed, scales, levels, out, threads);
    Py_RETURN_NONE;
}

BINDING(step_delta_rule) {
    DeltaRule d;
    float *out;
    READ("nnnnO&O&O&O&O&O&O&", &d.heads, &d.repeats, &d.key_size, &d.value_size, AT(d.query), AT(d.key), AT(d.value),
         AT(d.log_decay), AT(d.beta), AT(d.state), AT(out));
    step_delta_rule(d, out, threads);
    Py_RETURN_NONE;
}

#define TREE_FORMAT "nnnnnnifO&O&O&O&O&"
#define TREE_FIELDS(t)                                                                                       \
    &lanes, &t.queries, &t.keys, &t.key_heads, &t.repeats, &t.size, &t.window, &t.scale, AT(t.query), AT(t.key), \
        AT(t.value), AT(t.spans), AT(t.places)

BINDING(attend_tree) {
    ptrdiff_t lanes;
    TreeAttention t;
    READ(TREE_FORMAT "O&", TREE_FIELDS(t), AT(t.out));
    if (!wide(lanes, t.size)->attend_tree(t, threads)) return PyErr_NoMemory();
    Py_RETURN_NONE;
}

BINDING(attend_tree_backward) {
    ptrdiff_t lanes;
    TreeAttention t = {.out = NULL};
    TreeGradients g;
    READ("np" TREE_FORMAT "O&O&O&O&|O&", &g.shares, &g.in_int16, TREE_FIELDS(t), AT(g.out), AT(g.query), AT(g.key),
         AT(g.value), AT(t.out));
    g.in_int16 &= lanes == 8 || has_vnni();
    if (!wide(lanes, t.size)->attend_tree_backward(t, g, threads)) return PyErr_NoMemory();
    Py_RETURN_NONE;
}

static PyObject *lanes(PyObject *module, PyObject *unused) { return PyLong_FromLong(widest_lanes()); }

static PyObject *is_amd(PyObject *module, PyObject *unused) { return PyBool_FromLong(__builtin_cpu_is("amd")); }

/* Without VNNI, AMD's from Zen 3 on, which VPCLMULQDQ marks. Those before multiply integers at half the rate. */
static PyObject *gains_by_int16(PyObject *module, PyObject *unused) {
    return PyBool_FromLong(has_vnni() || (__builtin_cpu_is("amd") && __builtin_cpu_supports("vpclmulqdq")));
}

#define LISTED(name) {#name, bound_##name, METH_VARARGS, "Takes threads, sizes and addresses. See the headers."}

static PyMethodDef methods[] = {
    LISTED(normalise), LISTED(normalise_backward), LISTED(gate), LISTED(gate_backward), LISTED(rotate),
    LISTED(summarise_softmax), LISTED(scale_softmax), LISTED(diverge), LISTED(attend_decoding), LISTED(copy_rows),
    LISTED(attend_tree), LISTED(attend_tree_backward), LISTED(unpack_blocks), LISTED(step_delta_rule),
    {"gemm", (PyCFunction)(void (*)(void))gemm, METH_FASTCALL, "c = a @ b, or c += a @ b, on raw fp32 memory."},
    {"gemm_int16", (PyCFunction)(void (*)(void))bound_gemm_int16, METH_FASTCALL, "The same, in 16-bit integers."},
    {"gemm_stacked", (PyCFunction)(void (*)(void))bound_gemm_stacked, METH_FASTCALL, "A few of those, with one b."},
    LISTED(round_weight), LISTED(copy_rounded_rows), LISTED(kept_gate_backward), LISTED(add), LISTED(play),
    LISTED(recall_rows),
    {"rounded_bytes", rounded_bytes, METH_VARARGS, "What round_weight writes for [columns, depth]."},
    {"rounded_row_bytes", rounded_row_bytes, METH_O, "A slot of copy_rounded_rows, for rows of this size."},
    {"gains_by_int16", gains_by_int16, METH_NOARGS, "Whether this CPU multiplies 16-bit integers faster than floats."},
    {"lanes", lanes, METH_NOARGS, "16 with AVX-512, 8 with AVX2 and FMA, else 0."},
    {"is_amd", is_amd, METH_NOARGS, "Whether AMD made this CPU."},
    {NULL},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_native", .m_size = -1, .m_methods = methods};

PyMODINIT_FUNC PyInit__native(void) {
    if (pthread_key_create(&scratch_key, free)) return PyErr_NoMemory();
    return PyModule_Create(&definition);
}
