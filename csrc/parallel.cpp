#include "parallel.h"

thread_local std::atomic<bool> out_of_memory{false};

EXPORT void use_threads(Index threads) { omp_set_num_threads(threads); }

// Whether an allocation has failed since the last call.
EXPORT int ran_out_of_memory() { return out_of_memory.exchange(false); }
