/* Stands in front of the value layer's Python wrappers, and takes the calls from which they could
 * learn nothing straight to the real kernel. That is nearly every call of a training step.
 *
 * It is optional, and must do just what Wrapper.launch in values/wrapper.py does. */
#include <ATen/core/TensorBase.h>
#include <ATen/core/dispatch/Dispatcher.h>

extern "C" {
#include "null.h"
}

namespace {

int64_t most_integers, most_floats; /* as in values/store.py */
enum Effort { NONE, KNOWN_ONLY, FULL } effort = FULL; /* as in values/operator.py */

bool is_small(const at::TensorBase &tensor) {
    auto type = tensor.scalar_type();
    bool numeric = !c10::isIntegralType(type, true) || type == at::kByte || type == at::kChar;
    return tensor.numel() <= (numeric ? most_floats : most_integers);
}

bool is_plain(const at::TensorBase &tensor) {
    return tensor.defined() && tensor.is_cuda() && tensor.layout() == at::kStrided &&
           !tensor.key_set().has(c10::DispatchKey::Python) && !tensor.is_nested();
}

size_t extent(const at::TensorBase &tensor) {
    int64_t span = 1;
    for (int64_t d = 0; d < tensor.dim(); d++) span += (tensor.size(d) - 1) * tensor.stride(d);
    return tensor.numel() ? span * tensor.itemsize() : 0;
}

template <class Test> bool any_tensor(const c10::IValue &value, const Test &test) {
    if (value.isTensor()) return is_plain(value.toTensor()) && test(value.toTensor());
    if (value.isList())
        for (const auto &member : value.toListRef())
            if (any_tensor(member, test)) return true;
    return false;
}

void forget(const c10::IValue &value) {
    any_tensor(value, [](const at::TensorBase &tensor) {
        memkit_null_set_certainty(tensor.const_data_ptr(), extent(tensor), UNKNOWN);
        return false;
    });
}

struct InsideOperator {
    InsideOperator() { memkit_null_enter_operator(1); }
    ~InsideOperator() { memkit_null_enter_operator(-1); }
};

struct Shortcut : c10::OperatorKernel {
    c10::OperatorHandle op;
    c10::SafeKernelFunction real;
    std::optional<c10::SafeKernelFunction> wrapper;
    uint64_t reads, writes; /* a bit for each argument */
    int64_t largest_made_up;

    Shortcut(c10::OperatorHandle op, uint64_t reads, uint64_t writes, int64_t largest_made_up)
        : op(op), real(op.getComputedKernelForDispatchKey(c10::DispatchKey::CUDA)), reads(reads),
          writes(writes), largest_made_up(largest_made_up) {}

    bool has_nothing_to_compute(c10::ArrayRef<c10::IValue> arguments) const {
        if (writes == 1 && arguments[0].isTensor()) {
            if (!is_plain(arguments[0].toTensor())) return false; /* a copy to the host */
            if (effort != FULL && !is_small(arguments[0].toTensor())) return true;
        }
        if (effort == NONE) return true;
        auto is_unknown = [this](const at::TensorBase &tensor) {
            if (effort == FULL && tensor.numel() <= largest_made_up) return false;
            const void *start = tensor.const_data_ptr();
            size_t size = extent(tensor);
            if (tensor.numel() <= most_integers && memkit_null_certainty(start, size) != UNKNOWN)
                return false;
            return effort != FULL || !memkit_null_recipe(start, size);
        };
        for (size_t i = 0; i < arguments.size(); i++)
            if (reads >> i & 1 && any_tensor(arguments[i], is_unknown)) return true;
        return false;
    }

    void operator()(const c10::OperatorHandle &, c10::DispatchKeySet keys, c10::Stack *stack) {
        auto arguments = torch::jit::last(*stack, op.schema().arguments().size());
        if (!has_nothing_to_compute(arguments)) return wrapper->callBoxed(op, keys, stack);
        c10::SmallVector<c10::IValue, 4> written;
        for (size_t i = 0; i < arguments.size(); i++)
            if (writes >> i & 1) written.push_back(arguments[i]);
        {
            InsideOperator inside;
            real.callBoxed(op, keys, stack);
        }
        for (const auto &value : written) forget(value);
        auto results = torch::jit::last(*stack, op.schema().returns().size());
        for (const auto &value : results) forget(value);
    }
};

auto &prepared = *new std::vector<std::unique_ptr<Shortcut>>;
auto &registrations = *new std::vector<c10::RegistrationHandleRAII>;

} // namespace

/* Call before the Python wrappers are registered, to take hold of the real kernel. */
extern "C" void memkit_shortcut_prepare(const char *name, const char *overload, uint64_t reads,
                                        uint64_t writes, int64_t largest_made_up) {
    auto op = c10::Dispatcher::singleton().findSchemaOrThrow(name, overload);
    prepared.push_back(std::make_unique<Shortcut>(op, reads, writes, largest_made_up));
}

/* Call after they are registered. */
extern "C" void memkit_shortcut_install(int64_t integers, int64_t floats) {
    most_integers = integers, most_floats = floats;
    for (auto &shortcut : prepared) {
        auto op = shortcut->op;
        shortcut->wrapper.emplace(op.getComputedKernelForDispatchKey(c10::DispatchKey::CUDA));
        registrations.push_back(c10::Dispatcher::singleton().registerImpl(
            op.operator_name(), c10::DispatchKey::CUDA,
            c10::KernelFunction::makeFromBoxedFunctor(std::move(shortcut)), std::nullopt, nullptr,
            "memkit's null device"));
    }
    prepared.clear();
}

extern "C" void memkit_shortcut_set_effort(int level) { effort = Effort(level); }

extern "C" void memkit_shortcut_remove(void) { registrations.clear(); }
