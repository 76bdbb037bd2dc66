# Checks that Python cannot make: other CPUs' kernels, and the core under sanitizers. `run` drives them.
cmake_minimum_required(VERSION 3.20)
project(ktserve_native_tests LANGUAGES CXX)
include(CheckCXXSourceRuns)

option(EMULATE "also check the x86 kernels on software models of their instructions")
include(../../cpp_ext/core.cmake)

# Most of the core's files are shorter than the standard headers that they read.
target_precompile_headers(core PRIVATE <algorithm> <atomic> <chrono> <cmath> <functional> <map> <memory> <mutex>
  <numeric> <optional> <span> <string> <thread> <vector>)

# Under a sanitizer, a set of kernels takes up to a minute to compile.
function(omit_kernels_without feature name)
  check_cxx_source_runs("int main() { return __builtin_cpu_supports(\"${feature}\") != 0; }" CANNOT_RUN_${name})
  if(CANNOT_RUN_${name})
    set_property(TARGET ${name} PROPERTY SOURCES absent.cpp)
  endif()
  unset(CANNOT_RUN_${name} CACHE)  # the folder may be used on another CPU
endfunction()

if(TARGET amx)
  omit_kernels_without(avxvnni avx_vnni)
  omit_kernels_without(avx512bw avx512bw)
  omit_kernels_without(avx512vnni avx512)
  omit_kernels_without(amx-int8 amx)
endif()

foreach(check kernels stress)
  add_executable(check_${check} check_${check}.cpp)
  link_core(check_${check})
endforeach()

# These share the core of a sanitized build, but are too large to instrument themselves.
if(EMULATE)
  foreach(name avx_vnni avx512bw avx512 amx)
    add_kernels(emulated_${name} ${name} -fno-sanitize=all)
    target_include_directories(emulated_${name} BEFORE PRIVATE emulation)
    target_link_libraries(check_kernels PRIVATE emulated_${name})
  endforeach()
  target_compile_definitions(check_kernels PRIVATE KT_EMULATE)
endif()
