#include <stdexcept>
#include <string>

#include "kernels/kernels.h"

#if defined(__x86_64__)
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#elif defined(__aarch64__)
#include <sys/auxv.h>
#endif

namespace kt {

extern const Kernels amx_kernels, avx512_kernels, avx512bw_kernels, avx_vnni_kernels, avx2_kernels, neon_kernels;

namespace {

#if defined(__x86_64__)
struct Registers {
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
};

Registers extended_features(int subleaf) {
  Registers registers;
  __get_cpuid_count(7, subleaf, &registers.eax, &registers.ebx, &registers.ecx, &registers.edx);
  return registers;
}

// Linux lends the tile registers only to a process that asks for them.
bool acquire_amx() {
  constexpr unsigned kTileAndInt8 = 3u << 24;
  constexpr int kRequestPermission = 0x1023, kTileData = 18;
  return (extended_features(0).edx & kTileAndInt8) == kTileAndInt8 &&
         syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
}
#endif

}  // namespace

std::vector<const Kernels*> supported_kernels() {
  std::vector<const Kernels*> supported;
#if defined(__x86_64__)
  // These also check that the system saves the registers. Every CPU with AVX2 and FMA has F16C too.
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool avx512bw = avx2 && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl") &&
                        __builtin_cpu_supports("avx512dq");
  const bool avx512 = avx512bw && __builtin_cpu_supports("avx512vnni");
  if (avx512 && acquire_amx()) supported.push_back(&amx_kernels);
  if (avx512) supported.push_back(&avx512_kernels);
  if (avx512bw) supported.push_back(&avx512bw_kernels);
  if (avx2 && extended_features(1).eax >> 4 & 1) supported.push_back(&avx_vnni_kernels);
  if (avx2) supported.push_back(&avx2_kernels);
#elif defined(__aarch64__)
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) supported.push_back(&neon_kernels);
#endif
  supported.push_back(&portable_kernels);
  return supported;
}

const Kernels& find_kernels(std::string_view name) {
  for (const Kernels* kernels : supported_kernels()) {
    if (kernels->name == name) return *kernels;
  }
  throw std::invalid_argument("this CPU cannot run the " + std::string(name) + " kernels");
}

}  // namespace kt
