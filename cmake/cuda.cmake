# Decides whether to build for CUDA, and leaves LEANOPS_WITH_CUDA a boolean. If so, enables the language and defines
# leanops::torch_cuda; if not, LEANOPS_NO_CUDA_REASON says why.

set(torch_cuda "${LEANOPS_TORCH_ROOT}/lib/libtorch_cuda.so")

# Finds nvcc and the NVIDIA libraries that torch itself loads: a second copy of cuDNN or cuBLAS could not use torch's
# handles.
function(leanops_find_cuda)
  set(LEANOPS_NO_CUDA_REASON "LEANOPS_WITH_CUDA is ${LEANOPS_WITH_CUDA}")
  if(NOT LEANOPS_WITH_CUDA)
    return(PROPAGATE LEANOPS_NO_CUDA_REASON)
  endif()

  set(LEANOPS_NO_CUDA_REASON "this torch has no CUDA")
  if(NOT EXISTS "${torch_cuda}")
    return(PROPAGATE LEANOPS_NO_CUDA_REASON)
  endif()

  find_program(nvcc NAMES ${CMAKE_CUDA_COMPILER} $ENV{CUDACXX} nvcc NO_CACHE
    HINTS ENV CUDA_HOME ENV CUDA_PATH PATHS /usr/local/cuda PATH_SUFFIXES bin)
  set(LEANOPS_NO_CUDA_REASON "nvcc was not found; install the CUDA toolkit, or set CUDA_HOME")
  if(NOT nvcc)
    return(PROPAGATE LEANOPS_NO_CUDA_REASON)
  endif()

  foreach(name IN ITEMS cudart cublas cudnn)
    leanops_loaded_library(${name} "${torch_cuda}" ${name})
    set(LEANOPS_NO_CUDA_REASON "the lib${name} that torch needs was not found")
    if(NOT ${name})
      return(PROPAGATE LEANOPS_NO_CUDA_REASON)
    endif()
  endforeach()

  execute_process(COMMAND "${nvcc}" --version OUTPUT_VARIABLE banner)
  string(REGEX MATCH "release ([0-9]+\\.[0-9]+)" _ "${banner}")
  set(LEANOPS_CUDA_VERSION "${CMAKE_MATCH_1}")
  string(REGEX MATCH "\\.so\\.([0-9]+)" _ "${cudart}")
  set(torch_major "${CMAKE_MATCH_1}")
  set(LEANOPS_NO_CUDA_REASON "nvcc is from CUDA ${LEANOPS_CUDA_VERSION}, but torch needs CUDA ${torch_major}")
  if(NOT LEANOPS_CUDA_VERSION MATCHES "^${torch_major}\\.")
    return(PROPAGATE LEANOPS_NO_CUDA_REASON)
  endif()
  set(LEANOPS_NO_CUDA_REASON "nvcc is from CUDA ${LEANOPS_CUDA_VERSION}, but leanops needs 12.4 or later")
  if(LEANOPS_CUDA_VERSION VERSION_LESS 12.4)
    return(PROPAGATE LEANOPS_NO_CUDA_REASON)
  endif()

  cmake_path(GET cudnn PARENT_PATH cudnn_folder)
  cmake_path(GET nvcc PARENT_PATH nvcc_folder)
  find_path(cudnn_include cudnn.h NO_CACHE HINTS "${cudnn_folder}/../include" "${nvcc_folder}/../include")
  set(LEANOPS_NO_CUDA_REASON "cudnn.h was not found; add cuDNN's folder to CMAKE_PREFIX_PATH")
  if(NOT cudnn_include)
    return(PROPAGATE LEANOPS_NO_CUDA_REASON)
  endif()

  set(LEANOPS_NO_CUDA_REASON "")
  set(LEANOPS_NVIDIA_LIBRARIES "${cudart}" "${cublas}" "${cudnn}")
  return(PROPAGATE LEANOPS_NO_CUDA_REASON LEANOPS_CUDA_VERSION LEANOPS_NVIDIA_LIBRARIES nvcc cudnn_include)
endfunction()

# Sets `result` to the GPUs to compile for, in CMake's notation: TORCH_CUDA_ARCH_LIST, else this machine's, else Ampere
# to Blackwell.
function(leanops_gpu_targets result)
  if(NOT "$ENV{TORCH_CUDA_ARCH_LIST}" STREQUAL "")
    set(TORCH_CUDA_ARCH_LIST "$ENV{TORCH_CUDA_ARCH_LIST}" CACHE STRING "GPUs to compile for" FORCE)
  endif()
  execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader
    RESULT_VARIABLE no_driver OUTPUT_VARIABLE local_gpus ERROR_QUIET)
  if(TORCH_CUDA_ARCH_LIST)
    set(wanted "${TORCH_CUDA_ARCH_LIST}")
  elseif(NOT no_driver AND local_gpus MATCHES "^[0-9]")
    set(wanted "${local_gpus}")
  elseif(LEANOPS_CUDA_VERSION VERSION_LESS 12.8)
    set(wanted "8.0 9.0+PTX")
  else()
    set(wanted "8.0 9.0 10.0 12.0+PTX")
  endif()

  string(REGEX MATCHALL "[^ ;\n]+" wanted "${wanted}")
  set(targets "")
  foreach(gpu IN LISTS wanted)
    if(NOT gpu MATCHES "^([0-9]+)\\.([0-9][af]?)(\\+PTX)?$")
      message(FATAL_ERROR "TORCH_CUDA_ARCH_LIST has \"${gpu}\", but leanops takes numbers, as in \"8.0 9.0+PTX\".")
    elseif(CMAKE_MATCH_3)
      list(APPEND targets "${CMAKE_MATCH_1}${CMAKE_MATCH_2}")
    else()
      list(APPEND targets "${CMAKE_MATCH_1}${CMAKE_MATCH_2}-real")
    endif()
  endforeach()
  list(REMOVE_DUPLICATES targets)
  set(${result} "${targets}" PARENT_SCOPE)
endfunction()

leanops_find_cuda()
if(LEANOPS_NO_CUDA_REASON)
  if(LEANOPS_WITH_CUDA AND NOT LEANOPS_WITH_CUDA STREQUAL "AUTO")
    message(FATAL_ERROR "LEANOPS_WITH_CUDA is ${LEANOPS_WITH_CUDA}, but ${LEANOPS_NO_CUDA_REASON}.")
  endif()
  message(STATUS "leanops: torch ${LEANOPS_TORCH_VERSION}, CPU only, because ${LEANOPS_NO_CUDA_REASON}")
  set(LEANOPS_WITH_CUDA OFF)
  return()
endif()

set(LEANOPS_WITH_CUDA ON)
leanops_gpu_targets(CMAKE_CUDA_ARCHITECTURES)
message(STATUS "leanops: torch ${LEANOPS_TORCH_VERSION}, CUDA ${LEANOPS_CUDA_VERSION} for ${CMAKE_CUDA_ARCHITECTURES}")

set(CMAKE_CUDA_COMPILER "${nvcc}" CACHE FILEPATH "CUDA compiler")
set(CMAKE_CUDA_STANDARD 17)  # CMake 3.25 cannot ask nvcc for C++20, and kernels include no torch header.
set(CMAKE_CUDA_RUNTIME_LIBRARY None)  # We link torch's.
enable_language(CUDA)

add_library(leanops::torch_cuda INTERFACE IMPORTED GLOBAL)
target_include_directories(leanops::torch_cuda INTERFACE "${cudnn_include}" ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
target_link_libraries(leanops::torch_cuda INTERFACE
  "${torch_cuda}" "${LEANOPS_TORCH_ROOT}/lib/libc10_cuda.so" ${LEANOPS_NVIDIA_LIBRARIES})
