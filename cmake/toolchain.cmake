# Compiler defaults. They are plain variables, so they end with our directory and never reach a parent project.

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
endif()

set(CMAKE_POSITION_INDEPENDENT_CODE ON)
# Link-time optimisation could move AVX-512 code into functions that every CPU runs.
set(CMAKE_INTERPROCEDURAL_OPTIMIZATION OFF)
set(CMAKE_UNITY_BUILD_BATCH_SIZE 0)  # With CMAKE_UNITY_BUILD, a target is one unit.

find_program(LEANOPS_CCACHE ccache)
foreach(language IN ITEMS CXX CUDA)
  if(LEANOPS_CCACHE AND NOT DEFINED CMAKE_${language}_COMPILER_LAUNCHER)
    # Paths relative to the source let every copy of it share one cache.
    set(CMAKE_${language}_COMPILER_LAUNCHER env "CCACHE_BASEDIR=${PROJECT_SOURCE_DIR}" "${LEANOPS_CCACHE}")
  endif()
endforeach()
