/* Writes down each call of a torch operator, on any device and in any thread.
 *
 * It observes as torch's profiler does, so it keeps no tensor and changes no dispatch. A call is a
 * line of JSON with its shapes and the calls that it made. Equal calls share one line, so a model's
 * layers cost no more to read than one of them. probes/work/calls.py reads the lines. */
#define NDEBUG /* as in torch's releases; it changes the layout of RecordFunction */
#include <ATen/record_function.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/core/impl/LocalDispatchKeySet.h>
#include <dlfcn.h>
#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <deque>
#include <mutex>

namespace {

using Key = c10::DispatchKey;
/* With one of these, the operator is handed to other code, which calls the ones that really run. */
const c10::DispatchKeySet INDIRECT({Key::Python, Key::Functionalize, Key::FuncTorchBatched,
                                    Key::FuncTorchGradWrapper, Key::ZeroTensor});

/* A call is first noted in words, each value after a tag. Only a new one is turned into text. */
enum Tag : int64_t { NOTHING, NO, YES, INTEGER, LIST, TENSOR };
using Words = std::vector<int64_t>;

struct Log {
    std::mutex lock;
    std::deque<std::string> known; /* holds the keys of `numbers` */
    std::unordered_map<std::string_view, int64_t> numbers;
    std::string lines, text;
    Words outermost;
};
Log &the_log = *new Log; /* autograd's threads may outlive static objects */
std::atomic<bool> is_on;
std::atomic<int> starts;
at::CallbackHandle handle;

struct Call : at::ObserverContext {
    /* Its name, overload and inputs, the numbers of its inner calls, its outputs, and its stream. */
    Words words;
    size_t first_inner = 0;
    Call *outer = nullptr;
    bool is_indirect = false;
    int start = starts; /* in another thread, a call may outlast the log that it began in */
    std::optional<c10::Device> card;

    void add(int64_t word) { words.push_back(word); }

    void add_list(c10::ArrayRef<c10::IValue> values) {
        add(LIST), add(values.size());
        for (const auto &value : values) {
            if (value.isTensor()) add_tensor(*value.unsafeToTensorImpl());
            else if (value.isInt()) add(INTEGER), add(value.toInt());
            else if (value.isBool()) add(value.toBool() ? YES : NO);
            else if (value.isList()) add_list(value.toListRef());
            else add(NOTHING);
        }
    }

    void add_tensor(const c10::TensorImpl &tensor) {
        /* Asking such a tensor for its shape can run Python. */
        bool is_wrapper = tensor.key_set().has_any(INDIRECT);
        is_indirect |= is_wrapper;
        if (is_wrapper || !tensor.has_storage() || tensor.is_nested() || tensor.is_meta())
            return add(NOTHING);
        if (tensor.is_cuda()) card = tensor.device();
        add(TENSOR), add(tensor.is_cuda()), add(int64_t(c10::typeMetaToScalarType(tensor.dtype())));
        add(tensor.sizes().size());
        for (int64_t size : tensor.sizes()) add(size);
        for (int64_t stride : tensor.strides()) add(stride);
    }
};

/* Each of these takes what it has written off the front of `words`. */
std::string numbers_text(const int64_t *&words, size_t count) {
    std::string text = "[";
    for (size_t i = 0; i < count; i++) text.append(i ? "," : "").append(std::to_string(*words++));
    return text + "]";
}

std::string value_text(const int64_t *&words) {
    std::string text;
    switch (*words++) {
    case NO: return "false";
    case YES: return "true";
    case INTEGER: return std::to_string(*words++);
    case LIST:
        for (int64_t i = 0, count = *words++; i < count; i++)
            text.append(i ? "," : "").append(value_text(words));
        return "[" + text + "]";
    case TENSOR: {
        text = *words++ ? "{\"t\":[\"cuda\",\"" : "{\"t\":[\"cpu\",\"";
        auto type = c10::ScalarType(*words++);
        text.append(c10::toString(type)).append("\",").append(std::to_string(c10::elementSize(type)));
        size_t dimensions = *words++;
        text.append(",").append(numbers_text(words, dimensions));
        return text.append(",").append(numbers_text(words, dimensions)).append("]}");
    }
    default: return "null";
    }
}

std::string call_text(const Call &call, size_t inner_count) {
    const int64_t *words = call.words.data();
    std::string text = "[\"";
    text.append((const char *)*words++).append("\",\"");
    text.append((const char *)*words++).append("\",");
    text.append(value_text(words));
    std::string inner = numbers_text(words, inner_count);
    text.append(",").append(value_text(words)).append(",").append(inner);
    text.append(",").append(value_text(words));
    return text.append(",").append(value_text(words)).append("]");
}

thread_local Call *innermost;

template <class Text> void write_line(std::string_view key, const Text &text, Call *outer, int start) {
    std::lock_guard<std::mutex> hold(the_log.lock);
    if (start != starts) return;
    auto entry = the_log.numbers.find(key);
    if (entry == the_log.numbers.end()) {
        entry = the_log.numbers.emplace(the_log.known.emplace_back(key), the_log.numbers.size()).first;
        the_log.lines.append(the_log.lines.empty() ? "" : ",").append(text());
    }
    (outer ? outer->words : the_log.outermost).push_back(entry->second);
}

/* A boxed call hands over its whole stack. */
template <class Values> auto last(const Values &values, size_t count) {
    count = std::min(count, values.size());
    return c10::ArrayRef<c10::IValue>(values.data() + values.size() - count, count);
}

/* Many inner calls are these, which launch nothing. Leaving them out only saves time. */
bool is_bookkeeping(std::string_view name) {
    static constexpr std::string_view names[] = {
        "aten::as_strided", "aten::empty", "aten::empty_strided", "aten::empty_like", "aten::t",
        "aten::transpose", "aten::view", "aten::expand", "aten::result_type"};
    return std::find(std::begin(names), std::end(names), name) != std::end(names);
}

std::unique_ptr<at::ObserverContext> begin_call(const at::RecordFunction &function) {
    if (!is_on || (innermost && is_bookkeeping(function.name()))) return nullptr;
    if (!function.operator_name()) return nullptr; /* autograd names its nodes so too */
    auto call = std::make_unique<Call>();
    call->words.reserve(64);
    /* An operator's names stay where they are. */
    call->add(int64_t(function.name())), call->add(int64_t(function.overload_name()));
    call->add_list(last(function.inputs(), function.num_inputs()));
    call->first_inner = call->words.size();
    auto keys = c10::impl::tls_local_dispatch_key_set();
    call->is_indirect |= (keys.included_ - keys.excluded_).has(Key::Python); /* a dispatch mode */
    call->outer = innermost;
    innermost = call.get();
    return call;
}

/* CUDA's own handle, by which waits are logged. CUDAStream.h would need the toolkit's headers. */
int64_t current_stream(c10::Device card) {
    static auto handle_of = reinterpret_cast<int64_t (*)(const c10::Stream *)>(
        dlsym(dlopen("libc10_cuda.so", RTLD_LAZY | RTLD_NOLOAD), "_ZNK3c104cuda10CUDAStream6streamEv"));
    c10::Stream stream = c10::impl::getDeviceGuardImpl(card.type())->getStream(card);
    return handle_of ? handle_of(&stream) : stream.id();
}

void end_call(const at::RecordFunction &function, at::ObserverContext *context) {
    auto call = static_cast<Call *>(context);
    if (!call) return;
    innermost = call->outer;
    if (!is_on) return;
    size_t inner_count = call->words.size() - call->first_inner;
    call->add_list(last(function.outputs(), function.num_outputs()));
    call->add(call->is_indirect ? YES : NO);
    call->add(INTEGER), call->add(call->card ? current_stream(*call->card) : 0);
    call->add(inner_count); /* else a number could be taken for a tag */
    std::string_view key((const char *)call->words.data(), call->words.size() * sizeof(int64_t));
    write_line(key, [&] { return call_text(*call, inner_count); }, call->outer, call->start);
}

/* A data loader's worker would log for ever, and may have inherited a lock that is held. */
const int off_in_forks = pthread_atfork(nullptr, nullptr, [] { is_on = false; });

} // namespace

/* Forgets all earlier calls. */
extern "C" void memkit_log_start(void) {
    std::lock_guard<std::mutex> hold(the_log.lock);
    the_log.numbers.clear(), the_log.known.clear();
    the_log.lines.clear(), the_log.outermost.clear(), starts++;
    if (is_on.exchange(true)) return;
    at::RecordFunctionCallback callback(begin_call, end_call);
    callback.needsInputs(true).needsOutputs(true).scopes({at::RecordScope::FUNCTION});
    handle = at::addGlobalCallback(callback);
}

/* For a kernel that is launched past the dispatcher. */
extern "C" void memkit_log_add(const char *line) {
    if (is_on) write_line(line, [&] { return line; }, innermost, starts);
}

/* Returns the distinct calls, inner ones first, and the numbers of the outermost ones in order. */
extern "C" const char *memkit_log_stop(void) {
    if (!is_on.exchange(false)) return "[[],[]]";
    at::removeCallback(handle);
    std::lock_guard<std::mutex> hold(the_log.lock);
    const int64_t *order = the_log.outermost.data();
    the_log.text = "[[" + the_log.lines + "]," + numbers_text(order, the_log.outermost.size()) + "]";
    return the_log.text.c_str();
}
