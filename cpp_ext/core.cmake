# The core without its Python bindings. The native tests build it too, for other CPUs and under sanitizers.

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
find_package(Threads REQUIRED)

set(KT_SOURCE ${CMAKE_CURRENT_LIST_DIR}/src)
include_directories(${KT_SOURCE})
# The compiler may not fuse a multiply and an add on its own: it could do so in the one-token kernel and
# not in the many-token one, and a token's logits would then depend on its batch.
set(KT_FLAGS -ffp-contract=off -fno-math-errno -Wall -Wno-psabi)

set(KT_CORE_FILES
  kernels/select.cpp
  ops/attention.cpp
  ops/batch.cpp
  ops/channel.cpp
  ops/convolution.cpp
  ops/delta_net.cpp
  ops/expanded_mla.cpp
  ops/experts.cpp
  ops/indexer.cpp
  ops/kv_cache.cpp
  ops/kv_rounding.cpp
  ops/linear.cpp
  ops/pages.cpp
  ops/routing.cpp
  ops/rowwise.cpp
  ops/schedule.cpp
  ops/sparse_attention.cpp
  ops/sparse_cache.cpp
  ops/split_attention.cpp
  ops/streams.cpp
  program.cpp
  program_sparse.cpp
  program_streams.cpp
  runtime/device.cpp
  runtime/idle_tasks.cpp
  runtime/memory.cpp
  runtime/memory_policy.cpp
  runtime/signal.cpp
  runtime/thread_pool.cpp
  runtime/turns.cpp
  self_check.cpp
  weights/grids.cpp
  weights/interleave.cpp
  weights/matrices.cpp
  weights/planes.cpp
  weights/repacking.cpp
  weights/unpacking.cpp
)
list(TRANSFORM KT_CORE_FILES PREPEND ${KT_SOURCE}/)
add_library(core OBJECT ${KT_CORE_FILES})
target_compile_options(core PRIVATE ${KT_FLAGS})

# The kernels under `name`, on the primitives in simd/`header`.h. Further arguments are compiler flags.
function(add_kernels name header)
  add_library(${name} OBJECT ${KT_SOURCE}/kernels/table.cpp)
  target_compile_definitions(${name} PRIVATE
    KT_ISA=${name} KT_ISA_NAME="${name}" KT_ISA_TABLE=${name}_kernels KT_ISA_HEADER="kernels/simd/${header}.h")
  # GCC 12 takes the undefined vectors in its own intrinsics for uninitialised variables.
  target_compile_options(${name} PRIVATE ${KT_FLAGS} -Wno-uninitialized
    $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized> ${ARGN})
  set(KT_KERNELS ${KT_KERNELS} ${name} PARENT_SCOPE)
endfunction()

# From the least demanding up, because the linker keeps the first copy of an inline function that they share.
add_kernels(portable portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(AVX2 -mavx2 -mfma -mf16c)
  set(AVX512BW ${AVX2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  set(AVX512 ${AVX512BW} -mavx512vnni)
  add_kernels(avx2 avx2 ${AVX2})
  add_kernels(avx_vnni avx_vnni ${AVX2} -mavxvnni)
  add_kernels(avx512bw avx512bw ${AVX512BW})
  add_kernels(avx512 avx512 ${AVX512})
  add_kernels(amx amx ${AVX512} -mamx-tile -mamx-int8)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  add_kernels(neon neon -march=armv8.2-a+dotprod)
endif()

function(link_core target)
  target_compile_options(${target} PRIVATE ${KT_FLAGS})
  target_link_libraries(${target} PRIVATE core ${KT_KERNELS} Threads::Threads)
endfunction()
