# Finds torch, for our build and for apps that use the installed package.
# find_package(Torch) will not do: with a CUDA build of torch, it fails on a machine that has no CUDA toolkit.

# Sets `result` to the folder of a Python interpreter's package, or to nothing.
function(leanops_python_package result python name)
  execute_process(
    COMMAND "${python}" -c "import importlib.util as u; print(u.find_spec('${name}').submodule_search_locations[0])"
    OUTPUT_VARIABLE folder OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  set(${result} "${folder}" PARENT_SCOPE)
endfunction()

# Sets `result` to the first torch among: Torch_DIR, Python_EXECUTABLE's, CMake's prefixes, the folders given as further
# arguments, and that of the Python on the PATH. It is empty if there is none.
function(leanops_locate_torch result)
  if(Python_EXECUTABLE)
    leanops_python_package(of_named_python "${Python_EXECUTABLE}" torch)
  endif()
  leanops_python_package(of_default_python python3 torch)
  cmake_path(CONVERT "$ENV{CMAKE_PREFIX_PATH}" TO_CMAKE_PATH_LIST environment_prefixes)
  find_path(leanops_torch_config TorchConfig.cmake NO_CACHE NO_DEFAULT_PATH
    PATHS ${Torch_DIR} ${Torch_ROOT} ${of_named_python} ${CMAKE_PREFIX_PATH} ${environment_prefixes} ${ARGN}
          ${of_default_python} ${CMAKE_SYSTEM_PREFIX_PATH}
    PATH_SUFFIXES share/cmake/Torch Torch)
  set(root "")
  if(leanops_torch_config)
    get_filename_component(root "${leanops_torch_config}/../../.." ABSOLUTE)
  endif()
  set(${result} "${root}" PARENT_SCOPE)
endfunction()

# Sets `result` to the file that `library` loads for lib<name>, or to nothing.
function(leanops_loaded_library result library name)
  execute_process(COMMAND ldd "${library}" OUTPUT_VARIABLE loaded ERROR_QUIET)
  set(${result} "" PARENT_SCOPE)
  if(loaded MATCHES "lib${name}[-.][^ ]* => (/[^\n]*) \\(0x")
    # The system resolves the folder, because ".." after a symbolic link is not the folder above the link.
    cmake_path(GET CMAKE_MATCH_1 PARENT_PATH folder)
    cmake_path(GET CMAKE_MATCH_1 FILENAME file)
    execute_process(COMMAND realpath "${folder}" OUTPUT_VARIABLE folder OUTPUT_STRIP_TRAILING_WHITESPACE)
    set(${result} "${folder}/${file}" PARENT_SCOPE)
  endif()
endfunction()

# Sets LEANOPS_TORCH_ROOT and LEANOPS_TORCH_VERSION, and LEANOPS_NO_TORCH_REASON unless they name a torch that will do.
# Arguments are further folders to look in.
function(leanops_find_torch)
  leanops_locate_torch(root ${ARGN})
  if(NOT root)
    set(LEANOPS_NO_TORCH_REASON "leanops needs torch. Pass -DCMAKE_PREFIX_PATH=<LibTorch folder>, or \
-DPython_EXECUTABLE=<a Python that has torch>." PARENT_SCOPE)
    return()
  endif()
  file(READ "${root}/share/cmake/Torch/TorchConfigVersion.cmake" version_file)
  string(REGEX MATCH "[0-9]+\\.[0-9]+\\.[0-9]+" version "${version_file}")
  set(LEANOPS_NO_TORCH_REASON "" PARENT_SCOPE)
  if(version VERSION_LESS 2.11)
    set(LEANOPS_NO_TORCH_REASON "leanops needs torch 2.11 or later, but ${root} is torch ${version}." PARENT_SCOPE)
  endif()
  set(LEANOPS_TORCH_ROOT "${root}" PARENT_SCOPE)
  set(LEANOPS_TORCH_VERSION "${version}" PARENT_SCOPE)
endfunction()

# Defines leanops::torch as the torch in the folder `root`.
function(leanops_add_torch_target root)
  if(TARGET leanops::torch)
    return()
  endif()

  file(READ "${root}/share/cmake/Torch/TorchConfig.cmake" config)
  set(standard 20)
  if(config MATCHES "CXX_STANDARD ([0-9]+)")
    set(standard ${CMAKE_MATCH_1})
  endif()
  # at::vec calls SLEEF, which is a library of its own in conda's torch.
  leanops_loaded_library(sleef "${root}/lib/libtorch_cpu.so" sleef)
  find_package(Threads REQUIRED)
  file(REAL_PATH "${root}/include" headers)

  add_library(leanops::torch INTERFACE IMPORTED GLOBAL)
  target_compile_features(leanops::torch INTERFACE cxx_std_${standard})
  target_include_directories(leanops::torch INTERFACE "${headers}" "${headers}/torch/csrc/api/include")
  target_link_libraries(leanops::torch INTERFACE
    "${root}/lib/libtorch_cpu.so" "${root}/lib/libc10.so" ${sleef} ${CMAKE_THREAD_LIBS_INIT})
endfunction()
