/* Remembers what `plan` said of earlier calls. Part of dispatch.c. Callers hold Python's lock.
 *
 * A key is every word of the arguments but the tensors' addresses and contents. Those are all
 * that an op can read while planning, unless its shapes read data, and then it has no keys. */

enum { PLAN_BITS = 7, KEY_WORDS = 192, FEW_RESULTS = 4 };

typedef struct {
    int64_t count, capacity; /* past that, the call is too long to remember */
    uint64_t hash;
    int64_t *words;
} plan_key;

typedef struct {
    of_entry_point run;
    int64_t scratch_bytes, output_count, word_count;
    of_tensor outputs[]; /* and then the key's words */
} known_plan;

/* A new plan takes the place of the one whose hash starts with the same bits. */
typedef struct {
    known_plan *slots[1 << PLAN_BITS];
} plan_cache;

static inline void key_add(plan_key *key, int64_t word) {
    if (key->count < key->capacity) key->words[key->count] = word;
    key->count++;
    key->hash = (key->hash << 7 | key->hash >> 57) + (uint64_t)word;
}

static inline void key_add_real(plan_key *key, double real) {
    int64_t bits;
    memcpy(&bits, &real, sizeof bits);
    key_add(key, bits);
}

static inline void key_add_tensor(plan_key *key, const of_tensor *t) {
    key_add(key, (t->rank * 4 + t->origin) * OF_DTYPE_COUNT + t->dtype);
    for (int64_t d = 0; d < t->rank; d++) key_add(key, t->shape[d]), key_add(key, t->strides[d]);
}

/* Each list starts with its length, so no two calls of an op give the same words. */
static inline void key_add_value(plan_key *key, const of_value *value, const param *p) {
    if (p->options & OPTIONAL) key_add(key, value->none);
    if (value->none) return;
    switch (p->kind) {
    case TENSOR: key_add_tensor(key, value->as.tensor); break;
    case BOOL: key_add(key, value->as.flag); break;
    case INT: key_add(key, value->as.integer); break;
    case FLOAT: key_add_real(key, value->as.real); break;
    case DTYPE: key_add(key, value->as.dtype); break;
    case SCALAR:
        key_add(key, value->as.scalar.dtype);
        if (value->as.scalar.dtype == OF_FLOAT64) key_add_real(key, value->as.scalar.real);
        else key_add(key, value->as.scalar.integer);
        break;
    case STR:
        for (const char *letter = value->as.text; *letter; letter++) key_add(key, *letter);
        key_add(key, 0);
        break;
    case INTS:
        key_add(key, value->as.ints.count);
        for (int64_t i = 0; i < value->as.ints.count; i++) key_add(key, value->as.ints.items[i]);
        break;
    case FLOATS:
        key_add(key, value->as.floats.count);
        for (int64_t i = 0; i < value->as.floats.count; i++)
            key_add_real(key, value->as.floats.items[i]);
        break;
    default:
        key_add(key, value->as.tensors.count);
        for (int64_t i = 0; i < value->as.tensors.count; i++)
            key_add_tensor(key, &value->as.tensors.items[i]);
    }
}

static inline known_plan **slot_for(plan_cache *cache, const plan_key *key) {
    return &cache->slots[(key->hash ^ key->hash >> 32) * 0x9e3779b97f4a7c15u >> (64 - PLAN_BITS)];
}

static inline const known_plan *find_plan(plan_cache *cache, const plan_key *key) {
    const known_plan *plan = *slot_for(cache, key);
    if (!plan || plan->word_count != key->count) return NULL;
    const int64_t *words = (const int64_t *)(plan->outputs + plan->output_count);
    for (int64_t i = 0; i < key->count; i++)
        if (words[i] != key->words[i]) return NULL;
    return plan;
}

/* NULL when the call is too long, or there is no memory: it is then planned each time. */
static const known_plan *keep_plan(plan_cache *cache, const plan_key *key, const of_call *call,
                                   of_entry_point run) {
    if (key->count > key->capacity || call->output_count > FEW_RESULTS) return NULL;
    const size_t outputs = (size_t)call->output_count * sizeof *call->outputs;
    const size_t words = (size_t)key->count * sizeof *key->words;
    known_plan **slot = slot_for(cache, key);
    known_plan *plan = PyMem_Realloc(*slot, sizeof *plan + outputs + words);
    if (!plan) return NULL;
    *plan = (known_plan){run, call->scratch_bytes, call->output_count, key->count};
    memcpy(plan->outputs, call->outputs, outputs);
    memcpy(plan->outputs + plan->output_count, key->words, words);
    return *slot = plan;
}

/* The call gets a copy, since another thread may replace the plan while the kernel runs. */
static of_entry_point recall_plan(const known_plan *plan, of_call *call) {
    call->status = OF_OK;
    call->scratch_bytes = plan->scratch_bytes;
    call->output_count = plan->output_count;
    for (int64_t i = 0; i < plan->output_count; i++) {
        const of_tensor *from = &plan->outputs[i];
        of_tensor *to = &call->outputs[i];
        to->data = NULL, to->dtype = from->dtype, to->origin = OF_STORED, to->rank = from->rank;
        for (int64_t d = 0; d < from->rank; d++)
            to->shape[d] = from->shape[d], to->strides[d] = from->strides[d];
    }
    return plan->run;
}

static bool plan_agrees(const known_plan *plan, const of_call *call) {
    bool agrees = call->status == OF_OK && plan->scratch_bytes == call->scratch_bytes &&
                  plan->output_count == call->output_count;
    for (int64_t i = 0; agrees && i < plan->output_count; i++)
        agrees = same_form(&plan->outputs[i], &call->outputs[i]) &&
                 same_strides(&plan->outputs[i], &call->outputs[i]);
    return agrees;
}

static void forget_plans(plan_cache *cache) {
    for (int i = 0; i < 1 << PLAN_BITS; i++) PyMem_Free(cache->slots[i]);
}
