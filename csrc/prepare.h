// Windows of I and Q to a model's patches; reference/prepare.py explains the formulas.
#pragma once

#include "simd.h"

// Writes whichever it is given of the prepared patches, their mask, and each whole window's DC offset.
// `out` may be `patches`.
EXPORT void prepare_patches(const float* patches, const int64_t* lengths, float* out, bool* mask, float* offsets,
                            Index windows, Index count, Index width, Index remove_carrier, double dc_f);
