# Defines leanops::torch and, with CUDA, leanops::torch_cuda (torch's CUDA libraries, cudart, cuBLAS and cuDNN).

execute_process(
  COMMAND "${Python_EXECUTABLE}" -c "import importlib.util as u; print(u.find_spec('torch').submodule_search_locations[0])"
  OUTPUT_VARIABLE torch_root OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)

add_library(leanops::torch INTERFACE IMPORTED GLOBAL)
target_include_directories(leanops::torch INTERFACE "${torch_root}/include" "${torch_root}/include/torch/csrc/api/include")
target_link_libraries(leanops::torch INTERFACE "${torch_root}/lib/libtorch_cpu.so" "${torch_root}/lib/libc10.so")
target_compile_features(leanops::torch INTERFACE cxx_std_17)

find_package(OpenMP REQUIRED COMPONENTS CXX)
find_package(nlohmann_json REQUIRED)

if(LEANOPS_WITH_CUDA)
  set(CMAKE_CUDA_ARCHITECTURES 90-real)
  set(CMAKE_CUDA_RUNTIME_LIBRARY None)
  enable_language(CUDA)
  add_library(leanops::torch_cuda INTERFACE IMPORTED GLOBAL)
  target_include_directories(leanops::torch_cuda INTERFACE
    ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES} "${torch_root}/../nvidia/cudnn/include")
  target_link_libraries(leanops::torch_cuda INTERFACE
    "${torch_root}/lib/libtorch_cuda.so" "${torch_root}/lib/libc10_cuda.so"
    "${torch_root}/../nvidia/cu13/lib/libcudart.so.13" "${torch_root}/../nvidia/cu13/lib/libcublas.so.13"
    "${torch_root}/../nvidia/cudnn/lib/libcudnn.so.9")
endif()
