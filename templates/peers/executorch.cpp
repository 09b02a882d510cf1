// Calls ExecuTorch's kernels, or runs one of its programs, on memory that the caller owns.
// A call is built by pushing its values in order, bound once, and then run any number of times.

#include <executorch/runtime/executor/method.h>
#include <executorch/runtime/executor/platform_memory_allocator.h>
#include <executorch/runtime/executor/program.h>
#include <executorch/runtime/kernel/kernel_runtime_context.h>
#include <executorch/runtime/kernel/operator_registry.h>
#include <executorch/runtime/platform/platform.h>
#include <executorch/runtime/platform/runtime.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <iostream>
#include <memory>
#include <mutex>
#include <numeric>
#include <string>
#include <vector>

// Its own header includes one that the wheel leaves out.
namespace executorch::extension::threadpool {
class ThreadPool {
  public:
    bool _unsafe_reset_threadpool(uint32_t threads);
};
ThreadPool *get_threadpool();
} // namespace executorch::extension::threadpool

using namespace executorch::runtime;
using executorch::aten::ScalarType;
using executorch::aten::Tensor;
using executorch::aten::TensorImpl;
using Allocator = executorch::runtime::internal::PlatformMemoryAllocator;

namespace {

constexpr int ABORTED = -1;
constexpr size_t MOST_LOGGED = 2000;

struct Abort {};

std::mutex log_lock;
std::string log_text;
bool has_one_thread = false;
bool catches_aborts = false;

void keep_message(et_timestamp_t, et_pal_log_level_t level, const char *file, const char *,
                  size_t line, const char *message, size_t length) {
    std::lock_guard<std::mutex> held(log_lock);
    if (level >= kError && log_text.size() < MOST_LOGGED)
        log_text += std::string(message, length) + " (" + file + ":" + std::to_string(line) + ")\n";
}

// Some of its checks end the process. Unwinding instead saves starting another.
[[noreturn]] void on_abort() {
    if (catches_aborts) throw Abort{};
    std::fputs(log_text.c_str(), stderr);
    std::abort();
}

class Bytes final : public DataLoader {
  public:
    Bytes(const char *data, size_t size) : data_(data), size_(size) {}
    Result<size_t> size() const override { return size_; }
    Result<FreeableBuffer> load(size_t offset, size_t size, const SegmentInfo &) const override {
        if (offset > size_ || size > size_ - offset) return Error::InvalidArgument;
        return FreeableBuffer(data_ + offset, size, nullptr);
    }

  private:
    const char *data_;
    size_t size_;
};

} // namespace

struct Call {
    std::vector<EValue *> stack;
    OpFunction kernel = nullptr;
    Method *method = nullptr;
    Allocator scratch;

    // An EValue owns nothing that it points to.
    template <class T, class... Args> T *make(Args &&...args) {
        auto made = std::make_shared<T>(std::forward<Args>(args)...);
        owned_.push_back(made);
        return made.get();
    }
    template <class T> T *array(size_t count) {
        owned_.push_back(std::shared_ptr<T[]>(new T[count + 1]()));
        return static_cast<T *>(owned_.back().get());
    }
    template <class T> void push(T value) { stack.push_back(make<EValue>(value)); }

    // These two replace the last `count` values by one list of them.
    template <class T> void box(int count, T *unboxed) {
        EValue **items = array<EValue *>(count);
        std::copy(stack.end() - count, stack.end(), items);
        stack.resize(stack.size() - count);
        push(make<BoxedEvalueList<T>>(items, unboxed, count));
    }
    template <class T> void flatten(int count) {
        T *items = array<T>(count);
        std::transform(stack.end() - count, stack.end(), items,
                       [](EValue *v) { return v->to<T>(); });
        stack.resize(stack.size() - count);
        push(make<ArrayRef<T>>(items, count));
    }

    ~Call() {
        while (!owned_.empty()) owned_.pop_back();
    }

  private:
    std::vector<std::shared_ptr<void>> owned_;
};

extern "C" {

void et_start(int threads) {
    std::cerr.setstate(std::ios::failbit); // it would warn that its own logger is replaced
    register_pal(PalImpl::create(nullptr, on_abort, nullptr, nullptr, keep_message, nullptr,
                                 nullptr, __FILE__));
    std::cerr.clear();
    runtime_init();
    executorch::extension::threadpool::get_threadpool()->_unsafe_reset_threadpool(threads);
    has_one_thread = threads == 1;
}

const char *et_log() { return log_text.c_str(); }
bool et_has_kernel(const char *name) { return registry_has_op_function(name); }

Call *et_new() { return new Call; }
void et_free(Call *call) { delete call; }

void et_push_none(Call *call) { call->push(EValue()); }
void et_push_bool(Call *call, bool value) { call->push(value); }
void et_push_int(Call *call, int64_t value) { call->push(value); }
void et_push_float(Call *call, double value) { call->push(value); }

void et_push_string(Call *call, const char *text) {
    auto *kept = call->make<std::string>(text);
    call->push(call->make<ArrayRef<char>>(kept->data(), kept->size()));
}

// Row-major. A tensor that is not fixed may be resized to any shape of no more elements.
TensorImpl *et_push_tensor(Call *call, int dtype, int rank, const int32_t *shape, void *data,
                           bool is_fixed) {
    auto *sizes = call->array<int32_t>(rank), *strides = call->array<int32_t>(rank);
    auto *order = call->array<uint8_t>(rank);
    std::copy(shape, shape + rank, sizes);
    std::iota(order, order + rank, 0);
    for (int d = rank - 1; d >= 0; d--)
        strides[d] = d == rank - 1 ? 1 : strides[d + 1] * std::max(sizes[d + 1], 1);
    auto dynamism = is_fixed ? TensorShapeDynamism::STATIC : TensorShapeDynamism::DYNAMIC_BOUND;
    auto *tensor =
        call->make<TensorImpl>(ScalarType(dtype), rank, sizes, data, order, strides, dynamism);
    call->push(Tensor(tensor));
    return tensor;
}

int64_t et_size(const TensorImpl *tensor, int dim) { return tensor->size(dim); }

void et_list_bools(Call *call, int count) { call->flatten<bool>(count); }
void et_list_floats(Call *call, int count) { call->flatten<double>(count); }
void et_list_ints(Call *call, int count) { call->box(count, call->array<int64_t>(count)); }

void et_list_tensors(Call *call, int count) {
    call->box(count, call->make<std::vector<Tensor>>(count + 1, Tensor(nullptr))->data());
}

void et_list_optional_tensors(Call *call, int count) {
    for (auto item = call->stack.end() - count; item != call->stack.end(); ++item)
        if ((*item)->isNone()) *item = nullptr;
    call->box(count, call->array<std::optional<Tensor>>(count));
}

// This and the two below return an Error.
int et_bind_kernel(Call *call, const char *name) {
    auto found = get_op_function_from_registry(name);
    if (found.ok()) call->kernel = *found;
    et_push_none(call); // where it puts what it returns
    return int(found.error());
}

// The values are the program's inputs and then its outputs, for which it must plan no memory.
int et_bind_program(Call *call, const char *data, size_t size) {
    log_text.clear();
    auto loaded = Program::load(call->make<Bytes>(data, size));
    if (!loaded.ok()) return int(loaded.error());
    auto *program = call->make<Program>(std::move(*loaded));
    auto meta = program->method_meta("forward");
    if (!meta.ok()) return int(meta.error());
    auto *lasting = call->make<Allocator>();
    auto *planned = call->make<std::vector<Span<uint8_t>>>();
    for (size_t i = 0; i < meta->num_memory_planned_buffers(); i++) {
        size_t bytes = *meta->memory_planned_buffer_size(i);
        planned->emplace_back(static_cast<uint8_t *>(lasting->allocate(bytes + 64, 64)), bytes);
    }
    auto *buffers =
        call->make<HierarchicalAllocator>(Span<Span<uint8_t>>(planned->data(), planned->size()));
    auto method = program->load_method("forward", call->make<MemoryManager>(lasting, buffers));
    if (!method.ok()) return int(method.error());
    call->method = call->make<Method>(std::move(*method));
    size_t inputs = call->method->inputs_size();
    if (inputs + call->method->outputs_size() != call->stack.size())
        return int(Error::InvalidProgram);
    Error error = Error::Ok;
    for (size_t i = inputs; i < call->stack.size() && error == Error::Ok; i++) {
        const Tensor &out = call->stack[i]->toTensor();
        error = call->method->set_output_data_ptr(out.mutable_data_ptr(), out.nbytes(), i - inputs);
    }
    return int(error);
}

int et_run(Call *call) {
    log_text.clear();
    if (call->method) {
        for (size_t i = 0; i < call->method->inputs_size(); i++)
            if (Error error = call->method->set_input(*call->stack[i], i); error != Error::Ok)
                return int(error);
        return int(call->method->execute());
    }
    KernelRuntimeContext context(nullptr, &call->scratch);
    int status = ABORTED;
    catches_aborts = has_one_thread; // or others might still be at work on this stack
    try {
        call->kernel(context, {call->stack.data(), call->stack.size()});
        status = int(context.failure_state());
    } catch (const Abort &) {
    }
    catches_aborts = false;
    call->scratch.reset();
    return status;
}
}
