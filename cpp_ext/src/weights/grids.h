// The IQ1, IQ2 and IQ3 formats store indices into a codebook, which ggml calls a grid. Each entry, a point, gives 4 or
// 8 weights. Python passes the grids in at start-up.
#pragma once

#include <cstdint>
#include <span>

#include "weights/format.h"

namespace kt {

// A point gives each weight a level from 0 to 7. Bit 3 is then set from a sign or an offset, and these give the code.
inline constexpr uint8_t kIq1Codes[16] = {9, 17, 25, 0, 0, 0, 0, 0, 7, 15, 23};     // 8 * (-1, 0 or 1) ± 1, plus 16
inline constexpr uint8_t kIq2Codes[16] = {72, 89, 107, 0, 0, 0, 0, 0, 56, 39, 21};  // ±(8, 25 or 43), plus 64
inline constexpr uint8_t kIq3xxsCodes[16] = {68, 76, 84, 92, 100, 108, 116, 126, 60, 52, 44, 36, 28, 20, 12, 2};
inline constexpr uint8_t kIq3sCodes[16] = {17, 19, 21, 23, 25, 27, 29, 31, 15, 13, 11, 9, 7, 5, 3, 1};

constexpr int kMaxGridSize = 2048;

// One format's points, in two encodings. The padding keeps a vector load at any point, in any lane, within the struct.
struct alignas(64) Grid {
  // The levels of eight weights in 2 bits each, or of four in 4: the even weights in the low byte, the odd in the high.
  uint16_t entries[kMaxGridSize];
  // A byte for each weight: its size without the sign, or for IQ1 its distance above the lowest level.
  uint8_t magnitudes[8 * kMaxGridSize + 32];
};
extern Grid grids[kFormatCount];

void set_grid(int format, std::span<const uint16_t> entries);

}  // namespace kt
