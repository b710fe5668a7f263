/* Does what `stop_recording_cpu_memory` in compat/profiler.py does, with no object for each event. */
#include <torch/csrc/autograd/profiler_legacy.h>

#include <algorithm>

extern "C" const int64_t *memkit_stop_recording_cpu_memory(size_t *count) {
    static thread_local std::vector<int64_t> changes;
    std::vector<std::pair<double, int64_t>> events; /* the time, and the bytes */
    size_t threads = 0;
    try {
        for (const auto &thread : torch::autograd::profiler::disableProfilerLegacy()) {
            threads++;
            for (const auto &event : thread)
                if (event.cpuMemoryUsage()) events.emplace_back(event.cpuUs(), event.cpuMemoryUsage());
        }
    } catch (const std::exception &) {
        return nullptr;
    }
    auto is_earlier = [](const auto &one, const auto &other) { return one.first < other.first; };
    if (threads > 1) std::stable_sort(events.begin(), events.end(), is_earlier);
    changes.assign(1, 0); /* so that it has an address */
    for (const auto &event : events) changes.push_back(event.second);
    return *count = events.size(), changes.data() + 1;
}
