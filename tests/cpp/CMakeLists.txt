add_executable(leanops_tests attention_test.cpp errors_test.cpp language_model_test.cpp math_test.cpp modules_test.cpp
                             ops_test.cpp private_ops_test.cpp transformer_layers_test.cpp)
# Each file has its own names for its table and constants.
set_target_properties(leanops_tests PROPERTIES UNITY_BUILD OFF)
target_link_libraries(leanops_tests PRIVATE leanops::leanops leanops_settings GTest::gtest_main)
# The tests' time goes into the library and torch, so optimising them would only slow the build.
target_compile_options(leanops_tests PRIVATE "$<$<COMPILE_LANGUAGE:CXX>:-O0>")

if(LEANOPS_WITH_CUDA)
  target_sources(leanops_tests PRIVATE curand_draws.cu)
  target_link_libraries(leanops_tests PRIVATE leanops::torch_cuda)
endif()

# The fixture is compiled in, so that the executable runs anywhere.
set(fixture "${CMAKE_CURRENT_SOURCE_DIR}/fixtures/modules_v1.pt")
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${fixture}")
file(READ "${fixture}" bytes HEX)
string(REGEX REPLACE "(..)" "0x\\1," bytes "${bytes}")
file(GENERATE OUTPUT modules_v1.inc CONTENT "${bytes}\n")
target_include_directories(leanops_tests PRIVATE "${CMAKE_CURRENT_BINARY_DIR}")

add_test(NAME leanops_tests COMMAND leanops_tests)
