cmake_minimum_required(VERSION 3.25)
include(cmake/compiler.cmake)
project(leanops VERSION 0.3.0 LANGUAGES CXX)

set(LEANOPS_WITH_CUDA AUTO CACHE STRING "Build the CUDA, cuDNN and cuBLAS back ends: AUTO, ON or OFF")
option(LEANOPS_BUILD_TESTS "Build the C++ tests" OFF)
option(LEANOPS_RELOCATABLE "Record no folder of this machine: look for torch only beside leanops" OFF)
option(LEANOPS_WERROR "Treat warnings as errors" OFF)

include(cmake/toolchain.cmake)
include(cmake/sources.cmake)
include(cmake/torch.cmake)
leanops_find_torch()
if(LEANOPS_NO_TORCH_REASON)
  leanops_stop("${LEANOPS_NO_TORCH_REASON}")
endif()
leanops_add_torch_target("${LEANOPS_TORCH_ROOT}")
include(cmake/cuda.cmake)
include(cmake/third_party.cmake)

# What every part of the library compiles with.
add_library(leanops_settings INTERFACE)
target_include_directories(leanops_settings INTERFACE "${PROJECT_SOURCE_DIR}" "${PROJECT_SOURCE_DIR}/include")
target_compile_definitions(leanops_settings INTERFACE "$<$<BOOL:${LEANOPS_WITH_CUDA}>:LEANOPS_WITH_CUDA>")
target_compile_options(leanops_settings INTERFACE
  "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-fvisibility=hidden;-fvisibility-inlines-hidden>"
  "$<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr;-Xcompiler=-Wall,-Wextra,-fvisibility=hidden>")
if(LEANOPS_WERROR)
  target_compile_options(leanops_settings INTERFACE "$<IF:$<COMPILE_LANGUAGE:CUDA>,-Werror=all-warnings,-Werror>")
endif()

add_library(leanops SHARED)
target_include_directories(leanops PUBLIC
  "$<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>" "$<INSTALL_INTERFACE:include>")
target_link_libraries(leanops PUBLIC leanops::torch PRIVATE leanops_settings nlohmann_json::nlohmann_json)
# torch declares functions that it does not export. A call to one should fail the build, not the import.
target_link_options(leanops PRIVATE LINKER:--no-undefined)
# An AOTInductor package needs libtorch.so, and has no search path of its own.
target_link_libraries(leanops PRIVATE
  "-Wl,--push-state,--no-as-needed,\"${LEANOPS_TORCH_ROOT}/lib/libtorch.so\",--pop-state")

# What an app links. One that only loads a scripted model calls nothing of ours, so the linker would drop the library.
add_library(leanops_kept INTERFACE)
add_library(leanops::leanops ALIAS leanops_kept)
target_link_libraries(leanops_kept INTERFACE
  "-Wl,--push-state,--no-as-needed,\"$<TARGET_FILE:$<TARGET_NAME:leanops>>\",--pop-state" leanops)

add_subdirectory(ops)
add_subdirectory(torchscript)
add_subdirectory(nn)

if(LEANOPS_BUILD_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
endif()

if(PROJECT_IS_TOP_LEVEL)
  add_subdirectory(benchmarks/cpp)
endif()

include(cmake/install.cmake)
