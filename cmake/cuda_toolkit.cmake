# Finds what a CUDA build needs, or the reason why there can be none.

# Sets `result` to the first header that nvcc misses, or to nothing. It preprocesses every CUDA header that our sources
# name, torch's among them, so the answer covers all that those include in this release of torch and of the toolkit.
function(leanops_missing_cuda_header result nvcc cudnn_include)
  cmake_path(GET CMAKE_CURRENT_FUNCTION_LIST_DIR PARENT_PATH root)
  set(patterns "")
  foreach(folder IN ITEMS autograd include nn ops tests/cpp torchscript)
    list(APPEND patterns "${root}/${folder}/*.h" "${root}/${folder}/*.c*")
  endforeach()
  file(GLOB_RECURSE sources ${patterns})
  set(includes "")
  foreach(source IN LISTS sources)
    file(STRINGS "${source}" lines
      REGEX "^#include <(ATen/cud|c10/cuda/|cub/|cuda/|thrust/|(cu|nv|cooperative)[^/]*\\.h>)")
    list(APPEND includes ${lines})
  endforeach()
  list(REMOVE_DUPLICATES includes)
  # A source may name a header for another release of torch, which says nothing about the toolkit.
  list(TRANSFORM includes REPLACE "^#include (<(ATen|c10)/[^>]*>).*" "#if __has_include(\\1)\n#include \\1\n#endif")
  list(JOIN includes "\n" includes)
  set(probe "${CMAKE_CURRENT_BINARY_DIR}/CMakeFiles/leanops_cuda_headers.cu")
  file(WRITE "${probe}" "${includes}\n")

  string(REGEX MATCHALL " -(I|isystem) ?[^ ]+" host_includes " ${CMAKE_CXX_FLAGS}")
  list(JOIN host_includes "" host_includes)
  separate_arguments(flags UNIX_COMMAND "$ENV{CUDAFLAGS} ${CMAKE_CUDA_FLAGS} ${host_includes}")
  foreach(host IN ITEMS $ENV{CUDAHOSTCXX} ${CMAKE_CUDA_HOST_COMPILER})
    list(APPEND flags "-ccbin=${host}")
    break()
  endforeach()
  execute_process(
    COMMAND "${CMAKE_COMMAND}" -E env LC_ALL=C
            "${nvcc}" -M -std=c++20 "-I${cudnn_include}" "-I${LEANOPS_TORCH_ROOT}/include" ${flags} "${probe}"
    OUTPUT_QUIET ERROR_VARIABLE errors)
  # GCC's words, then Clang's. CMake reports any other failure when it tries the compiler.
  set(${result} "" PARENT_SCOPE)
  if(errors MATCHES "fatal error: '?([^ ':]+)(: No such file|' file not found)")
    set(${result} "${CMAKE_MATCH_1}" PARENT_SCOPE)
  endif()
endfunction()

# Sets `result` to the name that NVIDIA's Debian repository gives the package with this header.
function(leanops_package_of_cuda_header result header version)
  string(REPLACE "." "-" suffix "${version}")
  if(header MATCHES "^(cublas|curand|cusolver|cusparse)")
    set(package lib${CMAKE_MATCH_1}-dev)
  elseif(header MATCHES "^(nv|cuda|cub|thrust)/")
    set(package cuda-cccl)
  elseif(header MATCHES "^crt/")
    set(package cuda-crt)
  elseif(header MATCHES "^cuda[._]")
    set(package cuda-cudart-dev)
  else()
    set(package cuda-toolkit)
  endif()
  set(${result} ${package}-${suffix} PARENT_SCOPE)
endfunction()

# Finds nvcc and the NVIDIA libraries that torch itself loads: a second copy of cuDNN or cuBLAS could not use torch's
# handles.
function(leanops_find_cuda)
  set(LEANOPS_NO_CUDA_REASON "LEANOPS_WITH_CUDA is ${LEANOPS_WITH_CUDA}")
  if(NOT LEANOPS_WITH_CUDA)
    return(PROPAGATE LEANOPS_NO_CUDA_REASON)
  endif()

  set(LEANOPS_NO_CUDA_REASON "this torch is built for ROCm, and leanops has kernels only for NVIDIA's GPUs")
  if(EXISTS "${LEANOPS_TORCH_ROOT}/lib/libtorch_hip.so")
    return(PROPAGATE LEANOPS_NO_CUDA_REASON)
  endif()

  set(torch_cuda "${LEANOPS_TORCH_ROOT}/lib/libtorch_cuda.so")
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

  foreach(name IN ITEMS cudart cublas cublasLt cudnn)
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

  leanops_missing_cuda_header(header "${nvcc}" "${cudnn_include}")
  if(header)
    leanops_package_of_cuda_header(package "${header}" ${LEANOPS_CUDA_VERSION})
    set(LEANOPS_NO_CUDA_REASON "the CUDA toolkit of ${nvcc} lacks ${header}; install ${package}")
    return(PROPAGATE LEANOPS_NO_CUDA_REASON)
  endif()

  set(LEANOPS_NO_CUDA_REASON "")
  set(LEANOPS_NVIDIA_LIBRARIES "${cudart}" "${cublas}" "${cublasLt}" "${cudnn}")
  return(PROPAGATE LEANOPS_NO_CUDA_REASON LEANOPS_CUDA_VERSION LEANOPS_NVIDIA_LIBRARIES nvcc cudnn_include)
endfunction()
