/* One call of one op: match and read the arguments, and plan. Part of dispatch.c. */

/* Other Python threads may run during a call with a tensor this large. */
enum { UNLOCKED_ELEMENTS = 16384 };
enum { CHECKED_BYTES = 1 << 26 }; /* more than this is compared with the memory available */

static PyObject *op_error, *check_fits, *out_name, *seed_name;

typedef struct {
    of_entry_point plan, run;
} build;

typedef void (*copier)(const of_context *, const of_tensor *target, const of_tensor *source);

typedef struct {
    PyObject *description; /* owns the objects below */
    PyObject *name;
    int positional, param_count, threads;
    int returned; /* the parameter that is written and returned, or -1 */
    int returns_list, shapes_read_data, trims;
    bool writes_in_place;
    param params[MOST_PARAMS];
    build builds[OF_DTYPE_COUNT];
    build latest;
    plan_cache plans;
    PyObject *programs; /* of a composed op, or None; see programs.h */
    PyObject *orders;   /* see dim_orders.h */
    copier copy;        /* NULL until a result may have to change its layout */
} kernel;

/* A call as Python made it. Every reference is borrowed. */
typedef struct {
    PyObject *const *args;
    Py_ssize_t count, keyword_count;
    PyObject *names[MOST_PARAMS], *keywords[MOST_PARAMS];
    PyObject *out,
        *seed;         /* NULL when not given. They are the op's own if it has such a parameter */
    PyObject *damage;  /* a list: guard the results' memory, and append what goes wrong */
    bool is_separated; /* Python has seen to overlap among the arguments */
    bool gives_torch;
} request;

/* One object for each parameter, NULL where the call leaves it out. */
typedef struct {
    PyObject *given[MOST_PARAMS];
    PyObject *buffers; /* `out`, when that is no parameter */
} matched;

/* `interned` is one of our names. A call's are nearly always interned too. */
static inline bool is_name(PyObject *name, PyObject *interned) {
    return name == interned ||
           (!PyUnicode_CHECK_INTERNED(name) && PyUnicode_Compare(name, interned) == 0);
}

static bool match_arguments(const kernel *k, const request *r, matched *m) {
    if (r->count > k->positional) return false;
    Py_ssize_t unused = r->keyword_count;
    PyObject *seed = r->seed;
    m->buffers = r->out;
    for (int i = 0; i < k->param_count; i++) {
        PyObject *name = k->params[i].name, *given = NULL;
        for (Py_ssize_t j = 0; unused && !given && j < r->keyword_count; j++)
            if (is_name(r->names[j], name)) given = r->keywords[j], unused--;
        if (!given && name == out_name) given = m->buffers, m->buffers = NULL;
        if (!given && name == seed_name) given = seed, seed = NULL;
        if (given && i < r->count) return false;
        m->given[i] = i < r->count ? r->args[i] : given;
    }
    return unused == 0 && (!seed || PyLong_CheckExact(seed));
}

static bool read_arguments(const kernel *k, const matched *m, of_value *values, arena *a) {
    for (int i = 0; i < k->param_count; i++) {
        const param *p = &k->params[i];
        if (!read_value(m->given[i] ? m->given[i] : p->fallback, p, &values[i], a)) return false;
    }
    return true;
}

/* Leaves the status OF_WRONG_BUILD when the build that the call needs is not loaded. */
static of_entry_point plan_afresh(kernel *k, const of_value *values, of_call *call, arena *a) {
    for (;;) {
        k->latest.plan(values, call);
        if (call->status == OF_WRONG_BUILD && k->builds[call->compute].plan) {
            k->latest = k->builds[call->compute];
        } else if (call->status == OF_NEED_ROOM) {
            call->output_capacity *= 8;
            call->outputs = arena_take(a, (size_t)call->output_capacity * sizeof *call->outputs);
            if (!call->outputs) return NULL;
        } else {
            return k->latest.run;
        }
    }
}

/* A call that is being checked is planned both ways, and then runs on the remembered plan. */
static of_entry_point plan(kernel *k, const of_value *values, of_call *call, arena *a,
                           bool is_checked, bool *is_stale) {
    if (k->shapes_read_data) return plan_afresh(k, values, call, a);
    int64_t words[KEY_WORDS];
    plan_key key = {0, KEY_WORDS, 0, words};
    for (int i = 0; i < k->param_count; i++) key_add_value(&key, &values[i], &k->params[i]);
    const known_plan *known = find_plan(&k->plans, &key);
    if (known && !is_checked) return recall_plan(known, call);
    const of_entry_point run = plan_afresh(k, values, call, a);
    *is_stale = known && !plan_agrees(known, call);
    if (call->status != OF_OK) return run;
    if (!known || *is_stale) known = keep_plan(&k->plans, &key, call, run);
    return known && is_checked ? recall_plan(known, call) : run;
}
