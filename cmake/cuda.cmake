# Decides whether to build for CUDA, and leaves LEANOPS_WITH_CUDA a boolean. If so, enables the language and defines
# leanops::torch_cuda; if not, LEANOPS_NO_CUDA_REASON says why.

include("${CMAKE_CURRENT_LIST_DIR}/cuda_toolkit.cmake")
include("${CMAKE_CURRENT_LIST_DIR}/gpu_targets.cmake")
include("${CMAKE_CURRENT_LIST_DIR}/messages.cmake")

string(TOUPPER "${LEANOPS_WITH_CUDA}" LEANOPS_WITH_CUDA)
leanops_find_cuda()
if(LEANOPS_NO_CUDA_REASON)
  if(LEANOPS_WITH_CUDA AND NOT LEANOPS_WITH_CUDA STREQUAL "AUTO")
    leanops_stop("LEANOPS_WITH_CUDA is ${LEANOPS_WITH_CUDA}, but ${LEANOPS_NO_CUDA_REASON}.")
  endif()
  message(STATUS "leanops: torch ${LEANOPS_TORCH_VERSION}, CPU only, because ${LEANOPS_NO_CUDA_REASON}")
  set(LEANOPS_WITH_CUDA OFF)
  return()
endif()

set(LEANOPS_WITH_CUDA ON)
leanops_gpu_targets(CMAKE_CUDA_ARCHITECTURES "${nvcc}")
message(STATUS "leanops: torch ${LEANOPS_TORCH_VERSION}, CUDA ${LEANOPS_CUDA_VERSION} for ${CMAKE_CUDA_ARCHITECTURES}")

set(CMAKE_CUDA_COMPILER "${nvcc}" CACHE FILEPATH "CUDA compiler")
set(CMAKE_CUDA_STANDARD 17)  # CMake 3.25 cannot ask nvcc for C++20, and kernels include no torch header.
set(CMAKE_CUDA_RUNTIME_LIBRARY None)  # We link torch's.
enable_language(CUDA)

add_library(leanops::torch_cuda INTERFACE IMPORTED GLOBAL)
target_include_directories(leanops::torch_cuda INTERFACE "${cudnn_include}" ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
target_link_libraries(leanops::torch_cuda INTERFACE
  "${LEANOPS_TORCH_ROOT}/lib/libtorch_cuda.so" "${LEANOPS_TORCH_ROOT}/lib/libc10_cuda.so" ${LEANOPS_NVIDIA_LIBRARIES})
