// The interleaving that matrices.h describes, and its inverse. A panel has `lanes` rows, a multiple of kTileRows.
#pragma once

#include <cstddef>

namespace kt {

constexpr int kTileRows = 4;

// Puts kTileRows rows of the file's blocks, `stride` apart, into a panel's lanes from `lane` on.
void interleave_tile(int format, const std::byte* rows, size_t stride, int blocks, int lane, int lanes,
                     std::byte* panel);

// Turns a panel back into the file's blocks. Row r starts at out + r * stride.
void deinterleave(int format, const std::byte* panel, int lanes, int blocks, std::byte* out, size_t stride);

}  // namespace kt
