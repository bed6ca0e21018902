# How a folder adds its sources to the library. Paths are relative to that folder.

# Compiles C++ sources as one unit, since torch's headers and templates are most of what each would compile. Unlike
# CMake's own unity files, this one has no absolute path in it to defeat ccache.
function(leanops_add_unit)
  file(RELATIVE_PATH folder "${PROJECT_SOURCE_DIR}" "${CMAKE_CURRENT_SOURCE_DIR}")
  set(includes "")
  foreach(source IN LISTS ARGN)
    cmake_path(SET source NORMALIZE "${folder}/${source}")
    string(APPEND includes "#include \"${source}\"  // NOLINT(bugprone-suspicious-include)\n")
  endforeach()
  set(unit "${CMAKE_BINARY_DIR}/leanops_joined/${folder}.cpp")
  file(CONFIGURE OUTPUT "${unit}" CONTENT "${includes}")
  target_sources(leanops PRIVATE "${unit}")
endfunction()

# leanops_add_sources(SOURCES... [CPU_KERNELS...] [CUDA...] [CUDA_KERNELS...] [HOPPER_KERNELS...])
#
#   SOURCES         joined into one unit, with CUDA's
#   CPU_KERNELS     compiled once for each instruction set
#   CUDA            C++ that only a build with CUDA has
#   CUDA_KERNELS    .cu files
#   HOPPER_KERNELS  .cu files that may use Hopper's own instructions, and so are compiled for sm_90a in place of sm_90
function(leanops_add_sources)
  cmake_parse_arguments(PARSE_ARGV 0 given "" "" "SOURCES;CPU_KERNELS;CUDA;CUDA_KERNELS;HOPPER_KERNELS")
  foreach(level IN LISTS LEANOPS_CPU_LEVELS)
    target_sources(leanops_cpu_${level} PRIVATE ${given_CPU_KERNELS})
  endforeach()
  if(LEANOPS_WITH_CUDA)
    list(APPEND given_SOURCES ${given_CUDA})
    target_sources(leanops_cuda_kernels PRIVATE ${given_CUDA_KERNELS})
    if(given_HOPPER_KERNELS)
      leanops_add_hopper_kernels(${given_HOPPER_KERNELS})
    endif()
  endif()
  if(given_SOURCES)
    leanops_add_unit(${given_SOURCES})
  endif()
endfunction()

# Kernels see nothing of torch and are never joined, so builds for different releases of torch share them in ccache.
function(leanops_add_cuda_objects name)
  add_library(${name} OBJECT ${ARGN})
  target_link_libraries(${name} PRIVATE leanops_settings)
  set_target_properties(${name} PROPERTIES UNITY_BUILD OFF)
  target_sources(leanops PRIVATE $<TARGET_OBJECTS:${name}>)
endfunction()

function(leanops_add_hopper_kernels)
  cmake_path(GET CMAKE_CURRENT_SOURCE_DIR FILENAME op)
  leanops_add_cuda_objects(leanops_${op} ${ARGN})
  # Code for sm_90a runs on no later GPU, so PTX stays that of sm_90.
  set(targets ${CMAKE_CUDA_ARCHITECTURES})
  list(TRANSFORM targets REPLACE "^90$" "90-real;90-virtual")
  set(targets ${targets})
  list(TRANSFORM targets REPLACE "^90-real$" "90a-real")
  list(REMOVE_DUPLICATES targets)
  set_target_properties(leanops_${op} PROPERTIES CUDA_ARCHITECTURES "${targets}")
endfunction()

# The baseline is linked first, so that the linker keeps its copy of every inline function that the levels share.
function(leanops_add_cpu_level level)
  add_library(leanops_cpu_${level} OBJECT)
  target_compile_definitions(leanops_cpu_${level} PRIVATE CPU_CAPABILITY=${level} CPU_CAPABILITY_${level})
  target_compile_options(leanops_cpu_${level} PRIVATE -Wno-psabi ${ARGN})
  target_link_libraries(leanops_cpu_${level} PRIVATE leanops_settings leanops::torch OpenMP::OpenMP_CXX)
  target_sources(leanops PRIVATE $<TARGET_OBJECTS:leanops_cpu_${level}>)
  set(LEANOPS_CPU_LEVELS ${LEANOPS_CPU_LEVELS} ${level} PARENT_SCOPE)
endfunction()
