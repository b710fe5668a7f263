/* All of memkit's C++ is compiled as one, since reading torch's headers takes most of the time. */
#include "operator_log.cpp" /* first, since it defines NDEBUG */
#include "cpu_events.cpp"
#ifdef __linux__
#include "../null/csrc/shortcut.cpp"
#endif
