// The inverse of the interleaving that matrices.h describes.
#pragma once

#include <cstddef>

namespace kt {

// Turns a panel of `lanes` rows, a multiple of four, back into the file's blocks. Row r starts at out + r * stride.
void deinterleave(int format, const std::byte* panel, int lanes, int blocks, std::byte* out, size_t stride);

}  // namespace kt
