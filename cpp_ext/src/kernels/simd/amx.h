// AVX-512, with matmuls of many tokens done by the AMX matrix unit.
#pragma once

#include "kernels/simd/avx512.h"

#define KT_MATMUL AmxMatmul
#define KT_MATMUL_HEADER "kernels/matmul_amx.h"
