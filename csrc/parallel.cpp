#include "parallel.h"

EXPORT void use_threads(Index threads) { omp_set_num_threads(threads); }
