// Calls a kernel with the values on a program's stack. Part of register.cpp.
#pragma once

#include <executorch/runtime/kernel/kernel_runtime_context.h>
#include <executorch/runtime/kernel/operator_registry.h>
#include <executorch/runtime/platform/log.h>
#include <executorch/runtime/platform/runtime.h>

#include <cstring>
#include <optional>
#include <type_traits>
#include <utility>

namespace {

using executorch::runtime::Error;
using executorch::runtime::EValue;
using executorch::runtime::Kernel;
using executorch::runtime::KernelRuntimeContext;
using executorch::runtime::Span;

template <class T> struct Unboxed {
    static T from(EValue &value) { return value.to<T>(); }
};
template <> struct Unboxed<executorch::aten::Tensor> {
    static executorch::aten::Tensor &from(EValue &value) { return value.toTensor(); }
};
template <> struct Unboxed<double> {
    static double from(EValue &value) {
        return value.isInt() ? double(value.toInt()) : value.toDouble();
    }
};
template <class T> struct Unboxed<std::optional<T>> {
    static std::optional<T> from(EValue &value) {
        return value.isNone() ? std::nullopt : std::optional<T>(Unboxed<T>::from(value));
    }
};

template <auto kernel> struct Boxed;

template <class Result, class... Params, Result (*kernel)(KernelRuntimeContext &, Params...)>
struct Boxed<kernel> {
    // The stack's last value is for what is returned, which the outs already hold.
    static void call(KernelRuntimeContext &context, Span<EValue *> stack) {
        if (stack.size() == sizeof...(Params) + 1)
            return unbox(context, stack, std::index_sequence_for<Params...>());
        ET_LOG(Error, "the program was exported with another schema than this kernel's");
        context.fail(Error::InvalidProgram);
    }

    template <size_t... position>
    static void unbox(KernelRuntimeContext &context, Span<EValue *> stack,
                      std::index_sequence<position...>) {
        kernel(context, Unboxed<std::decay_t<Params>>::from(*stack[position])...);
    }
};

// ExecuTorch's own test logs an error for each name that is free.
inline bool is_taken(const char *name) {
    for (const Kernel &kernel : executorch::runtime::get_registered_kernels())
        if (std::strcmp(kernel.name_, name) == 0 && kernel.kernel_key_.is_fallback()) return true;
    return false;
}

// ExecuTorch would abort on a name that it already has.
template <size_t count> bool register_once(const Kernel (&kernels)[count]) {
    executorch::runtime::runtime_init();
    for (const Kernel &kernel : kernels) {
        if (is_taken(kernel.name_))
            ET_LOG(Error, "%s already has a kernel, which stays", kernel.name_);
        else if (executorch::runtime::register_kernel(kernel) != Error::Ok) return false;
    }
    return true;
}

} // namespace
