target_sources(leanops PRIVATE choose_level.cpp)

# Each backend.cpp is compiled once for each instruction set. The baseline is linked first, so that the linker keeps its
# copy of every inline function that the levels share.
function(leanops_add_cpu_level level)
  add_library(leanops_cpu_${level} OBJECT attention/backend.cpp backend.cpp)
  set_target_properties(leanops_cpu_${level} PROPERTIES POSITION_INDEPENDENT_CODE ON)
  target_compile_definitions(leanops_cpu_${level} PRIVATE CPU_CAPABILITY=${level} CPU_CAPABILITY_${level})
  target_compile_options(leanops_cpu_${level} PRIVATE -Wno-psabi ${ARGN})
  target_link_libraries(leanops_cpu_${level} PRIVATE leanops_settings leanops::torch OpenMP::OpenMP_CXX)
  target_sources(leanops PRIVATE $<TARGET_OBJECTS:leanops_cpu_${level}>)
endfunction()

leanops_add_cpu_level(DEFAULT)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  leanops_add_cpu_level(AVX2 -mavx2 -mfma -mf16c -mno-avx256-split-unaligned-load -mno-avx256-split-unaligned-store)
  # GCC 12 warns about its own AVX-512 headers. Its if-conversion can also turn `if (flag) vector += other` on doubles
  # into an add whose lane mask is the flag, so that only the first lane changes.
  leanops_add_cpu_level(AVX512 -mavx512f -mavx512bw -mavx512vl -mavx512dq -mfma -mf16c
    "$<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized$<SEMICOLON>-fno-tree-loop-if-convert>" -Wno-uninitialized)
endif()
# By flag, not by file: torch brings its own copy of the runtime, which is the one that must be loaded.
target_link_options(leanops PRIVATE "SHELL:${OpenMP_CXX_FLAGS}")
