// One call of an opforge kernel on ExecuTorch's values. Part of kernels.cpp.
// It throws nothing, and takes its memory from the method's temporary allocator.
#pragma once

#include <executorch/runtime/kernel/kernel_includes.h>
#include <executorch/runtime/kernel/thread_parallel_interface.h>

#include <atomic>
#include <cmath>
#include <cstring>
#include <initializer_list>
#include <limits>
#include <random>

#include "../csrc/include/opforge.h"

namespace {

using executorch::aten::ArrayRef;
using executorch::aten::Layout;
using executorch::aten::MemoryFormat;
using executorch::aten::Scalar;
using executorch::aten::ScalarType;
using executorch::aten::SizesType;
using executorch::aten::Tensor;
using executorch::runtime::Error;
using executorch::runtime::KernelRuntimeContext;

[[maybe_unused]] constexpr std::optional<bool> none;

#define OF_SCALAR_TYPE(name, size, scalar_type) ScalarType::scalar_type,
constexpr ScalarType DTYPES[OF_DTYPE_COUNT] = {OF_EACH_DTYPE(OF_SCALAR_TYPE)};

[[maybe_unused]] inline int64_t fresh_seed() {
    std::random_device device;
    return int64_t(uint64_t(device()) << 31 ^ device());
}

// The pool cuts a long range into a piece for each thread. No public header gives their number.
inline int thread_count() {
#ifdef ET_USE_THREADPOOL
    static const int count = [] {
        std::atomic<int> pieces{0};
        executorch::extension::parallel_for(0, 1 << 20, 1, [&](int64_t, int64_t) { pieces++; });
        return pieces.load();
    }();
    return count;
#else
    return 1;
#endif
}

inline void parallel(void *, of_task task, void *closure, int64_t count) {
    const int64_t workers = of_min(count, thread_count());
    executorch::extension::parallel_for(0, workers, 1, [&](int64_t begin, int64_t end) {
        for (int64_t worker = begin; worker < end; worker++)
            for (int64_t i = count * worker / workers; i < count * (worker + 1) / workers; i++)
                task(closure, i, int(worker));
    });
}

inline bool same_strides(const of_tensor &a, const of_tensor &b) {
    for (int64_t d = 0; d < a.rank; d++)
        if (a.shape[d] > 1 && a.strides[d] != b.strides[d]) return false;
    return true;
}

// Both are dense, and have the same shape and dtype.
inline void copy_elements(const of_tensor &source, const of_tensor &target) {
    const int64_t size = of_item_size(source.dtype), count = of_numel(&source);
    if (count && same_strides(source, target)) {
        std::memmove(target.data, source.data, size_t(count * size));
        return;
    }
    for (int64_t i = 0; i < count; i++) {
        int64_t from = 0, to = 0;
        for (int64_t d = source.rank - 1, rest = i; d >= 0; rest /= source.shape[d--]) {
            from += rest % source.shape[d] * source.strides[d];
            to += rest % source.shape[d] * target.strides[d];
        }
        std::memcpy(of_address(&target, to), of_address(&source, from), size_t(size));
    }
}

// After a failure, which the context holds and the log explains, each step does nothing.
class Call {
  public:
    Call(KernelRuntimeContext &context, const char *name) : context_(context), name_(name) {}

    // For an argument that is written in place: the kernel writes a copy.
    const Tensor &copied(const Tensor &source, const Tensor &copy) {
        of_tensor from, to;
        if (describe(source, from) && fit(copy, from, to)) copy_elements(from, to);
        return copy;
    }
    ArrayRef<Tensor> copied(ArrayRef<Tensor> sources, ArrayRef<Tensor> copies) {
        if (!has_count(copies, int64_t(sources.size()))) return copies;
        for (size_t i = 0; i < copies.size(); i++) copied(sources[i], copies[i]);
        return copies;
    }

    template <class... Arguments>
    void run(of_entry_point plan, of_entry_point compute, ArrayRef<Tensor> results,
             const Arguments &...arguments) {
        const of_value values[] = {value(arguments)..., of_value{}};
        run_on(plan, compute, results, values);
    }

  private:
    bool fail(const char *cause, Error error = Error::InvalidArgument) {
        if (is_ok_) {
            ET_LOG(Error, "%s: %s", name_, cause);
            context_.fail(error);
        }
        (void)cause, (void)name_; // when logging is off
        return is_ok_ = false;
    }

    // Not every allocator can align beyond what malloc does.
    template <class T> T *take(int64_t count, size_t alignment = alignof(T)) {
        const uint64_t bytes = uint64_t(count) * sizeof(T) + alignment;
        if (is_ok_ && bytes == size_t(bytes)) {
            auto memory = context_.allocate_temp(size_t(bytes));
            if (memory.ok()) {
                char *start = static_cast<char *>(*memory);
                return reinterpret_cast<T *>(start + -uintptr_t(start) % alignment);
            }
        }
        fail("the method's temporary allocator is too small", Error::MemoryAllocationFailed);
        return nullptr;
    }

    of_dtype dtype_of(ScalarType type) {
        for (of_dtype dtype = 0; dtype < OF_DTYPE_COUNT; dtype++)
            if (DTYPES[dtype] == type) return dtype;
        fail("it was given a dtype that no kernel takes");
        return OF_BOOL;
    }

    bool describe(const Tensor &tensor, of_tensor &t) {
        if (tensor.dim() > OF_MAX_RANK) return fail("a tensor has more than 16 dims (a limit)");
        t = {};
        t.data = const_cast<void *>(tensor.const_data_ptr());
        t.dtype = dtype_of(tensor.scalar_type());
        t.rank = tensor.dim();
        for (int64_t d = 0; d < t.rank; d++)
            t.shape[d] = tensor.size(d), t.strides[d] = tensor.strides()[d];
        return is_ok_;
    }
    bool describe(const std::optional<Tensor> &tensor, of_tensor &t) {
        if (tensor) return describe(*tensor, t);
        t = {};
        t.origin = OF_ABSENT, t.rank = 1;
        return is_ok_;
    }

    // Resizes `out` to the shape of `wanted`, and describes it in `t`.
    bool fit(const Tensor &out, const of_tensor &wanted, of_tensor &t) {
        if (out.scalar_type() != DTYPES[wanted.dtype]) return fail("an out has the wrong dtype");
        SizesType sizes[OF_MAX_RANK];
        for (int64_t d = 0; d < wanted.rank; d++) {
            if (wanted.shape[d] > std::numeric_limits<SizesType>::max())
                return fail("a result is too large for ExecuTorch's sizes");
            sizes[d] = SizesType(wanted.shape[d]);
        }
        const ArrayRef<SizesType> shape(sizes, size_t(wanted.rank));
        if (executorch::runtime::resize_tensor(out, shape) != Error::Ok)
            return fail("an out cannot take its result's shape");
        return describe(out, t) && (t.data || !of_numel(&t) || fail("an out has no memory"));
    }

    bool has_count(ArrayRef<Tensor> outs, int64_t count) {
        return int64_t(outs.size()) == count || fail("there must be one out for each result");
    }

    void set(of_value &v, bool flag) { v.as.flag = flag; }
    void set(of_value &v, int64_t integer) { v.as.integer = integer; }
    void set(of_value &v, double real) { v.as.real = real; }
    void set(of_value &v, ScalarType type) { v.as.dtype = dtype_of(type); }
    void set(of_value &v, Layout layout) { v.as.text = layout == Layout::Strided ? "strided" : ""; }
    void set(of_value &v, MemoryFormat format) {
        v.as.text = format == MemoryFormat::Contiguous ? "contiguous_format"
                    : format == MemoryFormat::Preserve ? "preserve_format"
                                                       : "";
    }
    void set(of_value &v, const Scalar &number) {
        if (number.isFloatingPoint()) v.as.scalar = {OF_FLOAT64, 0, number.to<double>()};
        else if (number.isBoolean()) v.as.scalar = {OF_BOOL, number.to<bool>(), 0};
        else v.as.scalar = {OF_INT64, number.to<int64_t>(), 0};
    }
    void set(of_value &v, std::string_view text) {
        char *copy = take<char>(int64_t(text.size()) + 1);
        if (copy) copy[text.copy(copy, text.size())] = '\0';
        v.as.text = copy;
    }
    void set(of_value &v, ArrayRef<int64_t> list) {
        v.as.ints = {list.data(), int64_t(list.size())};
    }
    void set(of_value &v, ArrayRef<double> list) {
        v.as.floats = {list.data(), int64_t(list.size())};
    }
    void set(of_value &v, ArrayRef<bool> list) {
        int64_t *items = take<int64_t>(int64_t(list.size()));
        for (size_t i = 0; items && i < list.size(); i++) items[i] = list[i];
        v.as.ints = {items, int64_t(list.size())};
    }
    void set(of_value &v, const Tensor &tensor) {
        of_tensor *t = take<of_tensor>(1);
        if (t) describe(tensor, *t);
        v.as.tensor = t;
    }
    template <class T> void set(of_value &v, ArrayRef<T> tensors) {
        of_tensor *items = take<of_tensor>(int64_t(tensors.size()));
        for (size_t i = 0; items && i < tensors.size(); i++) describe(tensors[i], items[i]);
        v.as.tensors = {items, int64_t(tensors.size())};
    }
    template <class T> void set(of_value &v, const std::optional<T> &given) {
        if (given) set(v, *given);
        v.none = !given;
    }
    template <class T> of_value value(const T &argument) {
        of_value v = {};
        set(v, argument);
        return v;
    }

    bool is_accepted(of_status status, const of_call &call) {
        if (status == OF_NEED_ROOM) return has_count({}, -1);
        const Error error = status == OF_UNSUPPORTED ? Error::NotSupported : Error::InvalidArgument;
        return status == OF_OK || fail(call.message, error);
    }

    // A result goes through temporary memory only if its out has another dim order.
    void run_on(of_entry_point plan, of_entry_point compute, ArrayRef<Tensor> outs,
                const of_value *values) {
        const int64_t count = int64_t(outs.size());
        of_call call = {};
        call.context = {thread_count(), parallel, nullptr, nullptr};
        call.output_capacity = count;
        call.outputs = take<of_tensor>(2 * count);
        if (!is_ok_ || !is_accepted(plan(values, &call), call)) return;
        if (!has_count(outs, call.output_count)) return;
        of_tensor *results = call.outputs, *targets = call.outputs + count;
        for (int64_t i = 0; i < count && fit(outs[size_t(i)], results[i], targets[i]); i++) {
            const int64_t bytes = of_numel(&results[i]) * of_item_size(results[i].dtype);
            const bool is_direct = !bytes || same_strides(results[i], targets[i]);
            results[i].data = is_direct ? targets[i].data : take<char>(bytes, OF_SCRATCH_ALIGNMENT);
        }
        if (call.scratch_bytes)
            call.context.scratch = take<char>(call.scratch_bytes, OF_SCRATCH_ALIGNMENT);
        if (!is_ok_ || !is_accepted(compute(values, &call), call)) return;
        for (int64_t i = 0; i < count; i++)
            if (results[i].data != targets[i].data) copy_elements(results[i], targets[i]);
    }

    KernelRuntimeContext &context_;
    const char *name_;
    bool is_ok_ = true;
};

} // namespace
