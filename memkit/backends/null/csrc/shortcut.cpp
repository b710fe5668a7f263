/* Stands in front of the value layer's Python wrappers, and takes the calls from which they could
 * learn nothing straight to the real kernel. That is nearly every call of a training step.
 *
 * It also computes the commonest of the rest: arithmetic in place on small, known tensors.
 *
 * It is optional, and must do just what `launch` and `compute` in values/wrapper.py do. */
#define NDEBUG /* as in torch's releases */
#include <ATen/core/TensorBase.h>
#include <ATen/core/dispatch/Dispatcher.h>

extern "C" {
#include "null.h"
}
/* Other backends load this without the null device, and call nothing in this file. */
#pragma weak memkit_null_certainty
#pragma weak memkit_null_enter_operator
#pragma weak memkit_null_enter_own_work
#pragma weak memkit_null_has_room
#pragma weak memkit_null_is_in_a_range
#pragma weak memkit_null_recipe
#pragma weak memkit_null_set_certainty
#pragma weak memkit_null_set_zero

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

bool has_recipe(const at::TensorBase &tensor) {
    return memkit_null_recipe(tensor.const_data_ptr(), extent(tensor));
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

/* A tensor on the host like this one, over bytes that torch does not count. */
at::Tensor over(std::string &bytes, const at::TensorBase &like) {
    c10::Storage storage({}, bytes.size(), c10::DataPtr(bytes.data(), c10::kCPU));
    auto made = c10::make_intrusive<c10::TensorImpl>(
        std::move(storage), c10::DispatchKeySet(c10::DispatchKey::CPU), like.dtype());
    made->set_sizes_contiguous(like.sizes());
    return at::Tensor(std::move(made));
}

bool is_all_zero(const std::string &bytes) {
    return !bytes[0] && !memcmp(bytes.data(), bytes.data() + 1, bytes.size() - 1);
}

/* Arithmetic reads nothing back, so nothing comes of the values of the operators that it calls. */
thread_local int inside_arithmetic;

struct InsideOperator {
    bool is_arithmetic;
    InsideOperator(bool is_arithmetic) : is_arithmetic(is_arithmetic) {
        memkit_null_enter_operator(1), inside_arithmetic += is_arithmetic;
    }
    ~InsideOperator() { memkit_null_enter_operator(-1), inside_arithmetic -= is_arithmetic; }
};

struct Shortcut : c10::OperatorKernel {
    c10::OperatorHandle op;
    c10::SafeKernelFunction real;
    std::optional<c10::SafeKernelFunction> wrapper;
    uint64_t reads, writes; /* a bit for each argument */
    int64_t largest_made_up;
    bool is_arithmetic, is_zeroing; /* in place */

    Shortcut(c10::OperatorHandle op, uint64_t reads, uint64_t writes, int64_t largest_made_up,
             bool is_arithmetic)
        : op(op), real(op.getComputedKernelForDispatchKey(c10::DispatchKey::CUDA)), reads(reads),
          writes(writes), largest_made_up(largest_made_up), is_arithmetic(is_arithmetic),
          is_zeroing(op.schema().name() == "aten::zero_") {}

    bool has_nothing_to_compute(c10::ArrayRef<c10::IValue> arguments) const {
        if (writes == 1 && arguments[0].isTensor()) {
            const auto &target = arguments[0].toTensor();
            if (!is_plain(target)) return false; /* a copy to the host */
            if (effort != FULL && !is_small(target)) return true;
            if (is_zeroing && !is_small(target) && target.is_floating_point() && !has_recipe(target))
                return true;
        }
        if (effort == NONE || (inside_arithmetic && is_arithmetic)) return true;
        auto is_unknown = [this](const at::TensorBase &tensor) {
            if (effort == FULL && tensor.numel() <= largest_made_up) return false;
            const void *start = tensor.const_data_ptr();
            size_t size = extent(tensor);
            if (size && !memkit_null_is_in_a_range(start)) return true;
            if (tensor.numel() <= most_integers && memkit_null_certainty(start, size) != UNKNOWN)
                return false;
            return effort != FULL || !memkit_null_recipe(start, size);
        };
        for (size_t i = 0; i < arguments.size(); i++)
            if (reads >> i & 1 && any_tensor(arguments[i], is_unknown)) return true;
        return false;
    }

    /* The lowest of what it reads. UNKNOWN also for a call that is left to Python. */
    int certainty_in_place(c10::ArrayRef<c10::IValue> arguments) const {
        int lowest = EXACT;
        for (size_t i = 0; i < arguments.size(); i++) {
            if (arguments[i].isList()) return UNKNOWN;
            if (!arguments[i].isTensor()) continue;
            const auto &tensor = arguments[i].toTensor();
            if (i && tensor.defined() && tensor.unsafeGetTensorImpl()->is_wrapped_number()) continue;
            if (!is_plain(tensor) || !tensor.is_contiguous() || !is_small(tensor) || !tensor.numel() ||
                tensor.is_conj() || tensor.is_neg() || has_recipe(tensor))
                return UNKNOWN;
            if (reads >> i & 1)
                lowest = std::min(lowest, memkit_null_certainty(tensor.const_data_ptr(), tensor.nbytes()));
        }
        return lowest;
    }

    void compute_in_place(c10::DispatchKeySet keys, c10::Stack *stack, int certainty) {
        auto arguments = torch::jit::last(*stack, op.schema().arguments().size());
        at::Tensor target = arguments[0].toTensor();
        char *bytes = (char *)target.const_data_ptr();
        if (is_zeroing && certainty == EXACT) {
            launch(keys, stack);
            if (memkit_null_has_room(target.nbytes())) memkit_null_set_zero(bytes, target.nbytes());
            return;
        }
        c10::Stack on_host(arguments.begin(), arguments.end());
        std::vector<std::string> copies(on_host.size());
        for (size_t i = 0; i < on_host.size(); i++) {
            if (!on_host[i].isTensor() || !on_host[i].toTensor().is_cuda()) continue;
            const auto &tensor = arguments[i].toTensor();
            if (reads >> i & 1) copies[i].assign((const char *)tensor.const_data_ptr(), tensor.nbytes());
            else copies[i].resize(tensor.nbytes());
            on_host[i] = over(copies[i], tensor);
        }
        launch(keys, stack);
        memkit_null_enter_own_work(1);
        try {
            op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), &on_host);
        } catch (const std::exception &) { /* the CPU may lack a kernel for this dtype */
            certainty = UNKNOWN;
        }
        memkit_null_enter_own_work(-1);
        if (certainty == UNKNOWN || !memkit_null_has_room(target.nbytes())) return;
        if (certainty == EXACT && is_all_zero(copies[0])) return memkit_null_set_zero(bytes, target.nbytes());
        memcpy(bytes, copies[0].data(), target.nbytes());
        memkit_null_set_certainty(bytes, target.nbytes(), certainty);
    }

    void operator()(const c10::OperatorHandle &, c10::DispatchKeySet keys, c10::Stack *stack) {
        auto arguments = torch::jit::last(*stack, op.schema().arguments().size());
        if (has_nothing_to_compute(arguments)) return launch(keys, stack);
        int certainty = is_arithmetic ? certainty_in_place(arguments) : UNKNOWN;
        if (certainty != UNKNOWN) return compute_in_place(keys, stack, certainty);
        wrapper->callBoxed(op, keys, stack);
    }

    void launch(c10::DispatchKeySet keys, c10::Stack *stack) {
        auto arguments = torch::jit::last(*stack, op.schema().arguments().size());
        c10::SmallVector<c10::IValue, 4> written;
        for (size_t i = 0; i < arguments.size(); i++)
            if (writes >> i & 1) written.push_back(arguments[i]);
        {
            InsideOperator inside(is_arithmetic);
            real.callBoxed(op, keys, stack);
        }
        for (const auto &value : written) forget(value);
        auto results = torch::jit::last(*stack, op.schema().returns().size());
        for (const auto &value : results)
            if (written.empty() || !value.isSameIdentity(written[0])) forget(value);
    }
};

auto &prepared = *new std::vector<std::unique_ptr<Shortcut>>;
auto &registrations = *new std::vector<c10::RegistrationHandleRAII>;

} // namespace

/* Call before the Python wrappers are registered, to take hold of the real kernel. */
extern "C" void memkit_shortcut_prepare(const char *name, const char *overload, uint64_t reads,
                                        uint64_t writes, int64_t largest_made_up,
                                        bool is_arithmetic) {
    auto op = c10::Dispatcher::singleton().findSchemaOrThrow(name, overload);
    prepared.push_back(std::make_unique<Shortcut>(op, reads, writes, largest_made_up, is_arithmetic));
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
