// Stands in for the compiler's header, so that any x86 machine can run every x86 kernel: SIMDe for the
// vector instructions, and a model of the AMX tile instructions.
#pragma once

#define SIMDE_NO_NATIVE
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>
#include <simde/x86/f16c.h>
#include <simde/x86/fma.h>

#include <cstdint>
#include <cstdlib>
#include <cstring>

// What Debian's SIMDe lacks, a lane at a time.
namespace emulation {

using Floats = float __attribute__((vector_size(64)));
using Halves = _Float16 __attribute__((vector_size(32)));
using Words = int32_t __attribute__((vector_size(64)));
using Bytes = int8_t __attribute__((vector_size(16)));

// The hardware faults on an unconfigured tile or on shapes that do not match, and so does this.
struct Tiles {
  struct Config {
    uint8_t palette, reserved[15];
    uint16_t row_bytes[16];
    uint8_t rows[16];
  } config = {};
  uint8_t data[8][16][64];

  static void require(bool condition) {
    if (!condition) std::abort();
  }

  int rows(int tile) const {
    require(config.palette == 1 && config.rows[tile] > 0 && config.rows[tile] <= 16 && config.row_bytes[tile] <= 64);
    return config.rows[tile];
  }

  void zero(int tile) { std::memset(data[tile], 0, 64 * rows(tile)); }

  void load(int tile, const void* from, long stride) {
    for (int row = 0; row < rows(tile); ++row) {
      std::memcpy(data[tile][row], static_cast<const char*>(from) + row * stride, config.row_bytes[tile]);
    }
  }

  void store(int tile, void* to, long stride) const {
    for (int row = 0; row < rows(tile); ++row) {
      std::memcpy(static_cast<char*>(to) + row * stride, data[tile][row], config.row_bytes[tile]);
    }
  }

  // sums[m][n] += signed left[m][4k + i] * unsigned right[k][4n + i]
  void multiply_signed_by_unsigned(int sums, int left, int right) {
    require(rows(sums) == rows(left) && config.row_bytes[left] == 4 * rows(right) &&
            config.row_bytes[sums] == config.row_bytes[right]);
    for (int m = 0; m < rows(sums); ++m) {
      for (int n = 0; n < config.row_bytes[sums] / 4; ++n) {
        int32_t sum;
        std::memcpy(&sum, &data[sums][m][4 * n], sizeof sum);
        for (int k = 0; k < config.row_bytes[left]; ++k)
          sum += int8_t(data[left][m][k]) * data[right][k / 4][4 * n + k % 4];
        std::memcpy(&data[sums][m][4 * n], &sum, sizeof sum);
      }
    }
  }
};

inline thread_local Tiles tiles;

}  // namespace emulation

#undef _mm512_cvtph_ps
#undef _mm512_cvtps_ph
#undef _mm512_cvtepi32_epi8
#undef _mm512_cvtepu8_epi32
#undef _mm512_madd_epi16
#undef _mm256_dpbusd_avx_epi32
#undef _mm256_dpwssd_avx_epi32
#define _mm512_cvtph_ps(x) __builtin_convertvector(emulation::Halves(x), emulation::Floats)
#define _mm512_cvtps_ph(x, rounding) __builtin_convertvector(x, emulation::Halves)
#define _mm512_cvtepi32_epi8(x) __builtin_convertvector(emulation::Words(x), emulation::Bytes)
#define _mm512_cvtepu8_epi32(x) (__builtin_convertvector(emulation::Bytes(x), emulation::Words) & 0xff)
#define _mm512_madd_epi16 simde_mm512_madd_epi16  // its own alias has the wrong arguments
#define _mm256_dpbusd_avx_epi32 simde_mm256_dpbusd_epi32
#define _mm256_dpwssd_avx_epi32 simde_mm256_dpwssd_epi32

#define _tile_loadconfig(shapes) std::memcpy(&emulation::tiles.config, shapes, 64)
#define _tile_release() (emulation::tiles.config = {})
#define _tile_zero emulation::tiles.zero
#define _tile_loadd emulation::tiles.load
#define _tile_stored emulation::tiles.store
#define _tile_dpbsud emulation::tiles.multiply_signed_by_unsigned
