# Checks that Python cannot make: other CPUs' kernels, and the core under sanitizers. `run` drives them.
cmake_minimum_required(VERSION 3.20)
project(ktserve_native_tests LANGUAGES CXX)

option(EMULATE "also check the x86 kernels on software models of their instructions")
include(../../cpp_ext/core.cmake)

if(EMULATE)
  foreach(name avx_vnni avx512bw avx512 amx)
    add_kernels(emulated_${name} ${name})
    target_include_directories(emulated_${name} BEFORE PRIVATE emulation)
  endforeach()
  add_compile_definitions(KT_EMULATE)
endif()

foreach(check kernels stress)
  add_executable(check_${check} check_${check}.cpp)
  link_core(check_${check})
endforeach()
