target_sources(leanops PRIVATE
  backend.cpp
  bias_add.cpp
  bias_dropout_add.cpp
  bias_dropout_add_norm.cpp
  checks.cpp
  dropout.cpp
  dropout_mask.cpp
  layout.cpp
  mask.cpp
  new_key.cpp)

include(value.cmake OPTIONAL)
if(EXISTS "${CMAKE_CURRENT_SOURCE_DIR}/vendor/CMakeLists.txt")
  add_subdirectory(vendor)
endif()
add_subdirectory(cpu)
if(LEANOPS_WITH_CUDA)
  add_subdirectory(cuda)
  target_link_libraries(leanops PRIVATE leanops::torch_cuda)
endif()
