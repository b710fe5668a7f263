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

#include <atomic>
#include <charconv>
#include <mutex>

namespace {

using Key = c10::DispatchKey;
/* With one of these, the operator is handed to other code, which calls the ones that really run. */
const c10::DispatchKeySet INDIRECT({Key::Python, Key::Functionalize, Key::FuncTorchBatched,
                                    Key::FuncTorchGradWrapper, Key::ZeroTensor});

struct Log {
    std::mutex lock;
    std::unordered_map<std::string, int64_t> numbers;
    std::string lines, outermost, text;
};
Log &the_log = *new Log; /* autograd's threads may outlive static objects */
std::atomic<bool> is_on;
std::atomic<int> starts;
at::CallbackHandle handle;

void add_number(std::string &text, int64_t number) {
    char digits[24];
    text.append(digits, std::to_chars(digits, digits + sizeof digits, number).ptr - digits);
}

void add_member(std::string &list, int64_t number) {
    if (!list.empty()) list += ',';
    add_number(list, number);
}

struct Call : at::ObserverContext {
    std::string line, inner;
    Call *outer = nullptr;
    bool is_indirect = false;
    int start = starts; /* in another thread, a call may outlast the log that it began in */
    std::optional<c10::Device> card;

    template <class Members> void add_list(const Members &members) {
        line += '[';
        for (const auto &member : members) add(member), line += ',';
        if (line.back() == ',') line.pop_back();
        line += ']';
    }

    void add(int64_t number) { add_number(line, number); }

    void add(const c10::IValue &value) {
        if (value.isTensor()) add_tensor(*value.unsafeToTensorImpl());
        else if (value.isInt()) add(value.toInt());
        else if (value.isBool()) line += value.toBool() ? "true" : "false";
        else if (value.isList()) add_list(value.toListRef());
        else line += "null";
    }

    void add_tensor(const c10::TensorImpl &tensor) {
        /* Asking such a tensor for its shape can run Python. */
        bool is_wrapper = tensor.key_set().has_any(INDIRECT);
        is_indirect |= is_wrapper;
        if (is_wrapper || !tensor.has_storage() || tensor.is_nested() || tensor.is_meta()) {
            line += "null";
            return;
        }
        if (tensor.is_cuda()) card = tensor.device();
        line += tensor.is_cuda() ? "{\"t\":[\"cuda\",\"" : "{\"t\":[\"cpu\",\"";
        line += c10::toString(c10::typeMetaToScalarType(tensor.dtype()));
        line += "\",", add(tensor.itemsize());
        line += ',', add_list(tensor.sizes());
        line += ',', add_list(tensor.strides());
        line += "]}";
    }
};

thread_local Call *innermost;

void write_line(const std::string &line, Call *outer, int start) {
    std::lock_guard<std::mutex> hold(the_log.lock);
    if (start != starts) return;
    auto [entry, is_new] = the_log.numbers.try_emplace(line, the_log.numbers.size());
    if (is_new) the_log.lines.append(the_log.lines.empty() ? "" : ",").append(line);
    add_member(outer ? outer->inner : the_log.outermost, entry->second);
}

/* A boxed call hands over its whole stack. */
template <class Values> auto last(const Values &values, size_t count) {
    count = std::min(count, values.size());
    return c10::ArrayRef<c10::IValue>(values.data() + values.size() - count, count);
}

std::unique_ptr<at::ObserverContext> begin_call(const at::RecordFunction &function) {
    if (!is_on || !function.operator_name()) return nullptr; /* autograd names its nodes so too */
    auto call = std::make_unique<Call>();
    call->line.reserve(256);
    call->line.append("[\"").append(function.name()).append("\",\"");
    call->line.append(function.overload_name()).append("\",");
    call->add_list(last(function.inputs(), function.num_inputs()));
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
    call->line += ',';
    call->add_list(last(function.outputs(), function.num_outputs()));
    call->line.append(",[").append(call->inner).append(call->is_indirect ? "],true," : "],false,");
    call->add(call->card ? current_stream(*call->card) : 0);
    call->line += ']';
    write_line(call->line, call->outer, call->start);
}

/* A data loader's worker would log for ever, and may have inherited a lock that is held. */
const int off_in_forks = pthread_atfork(nullptr, nullptr, [] { is_on = false; });

} // namespace

/* Forgets all earlier calls. */
extern "C" void memkit_log_start(void) {
    std::lock_guard<std::mutex> hold(the_log.lock);
    the_log.numbers.clear(), the_log.lines.clear(), the_log.outermost.clear(), starts++;
    if (is_on.exchange(true)) return;
    at::RecordFunctionCallback callback(begin_call, end_call);
    callback.needsInputs(true).needsOutputs(true).scopes({at::RecordScope::FUNCTION});
    handle = at::addGlobalCallback(callback);
}

/* For a kernel that is launched past the dispatcher. */
extern "C" void memkit_log_add(const char *line) {
    if (is_on) write_line(line, innermost, starts);
}

/* Returns the distinct calls, inner ones first, and the numbers of the outermost ones in order. */
extern "C" const char *memkit_log_stop(void) {
    if (!is_on.exchange(false)) return "[[],[]]";
    at::removeCallback(handle);
    std::lock_guard<std::mutex> hold(the_log.lock);
    the_log.text = "[[" + the_log.lines + "],[" + the_log.outermost + "]]";
    return the_log.text.c_str();
}
