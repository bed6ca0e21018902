# Only `make bench-cpp` builds it, but it is in compile_commands.json for the linter.
add_executable(leanops_benchmark EXCLUDE_FROM_ALL transformer_layers.cpp)
set_target_properties(leanops_benchmark PROPERTIES UNITY_BUILD OFF)
target_link_libraries(leanops_benchmark PRIVATE leanops::leanops leanops_settings)
