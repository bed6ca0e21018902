# One layout serves a plain prefix and the Python package: lib/, include/ and share/cmake/, as in torch.

include(CMakePackageConfigHelpers)

# The loader looks for torch beside us first, as in site-packages, and then where the build found it.
block()
  set(folders "${LEANOPS_TORCH_ROOT}/lib")
  foreach(library IN LISTS LEANOPS_NVIDIA_LIBRARIES)
    cmake_path(GET library PARENT_PATH folder)
    list(APPEND folders "${folder}")
  endforeach()
  set(beside_us "${folders}")
  list(FILTER beside_us INCLUDE REGEX "/(torch|nvidia/[^/]+)/lib$")
  list(TRANSFORM beside_us REPLACE "^.*/(torch|nvidia/[^/]+)/lib$" "$ORIGIN/../../\\1/lib")
  set(search_path ${beside_us})
  if(NOT LEANOPS_RELOCATABLE)
    list(APPEND search_path ${folders})
  endif()
  list(REMOVE_DUPLICATES search_path)
  set_target_properties(leanops PROPERTIES INSTALL_RPATH "${search_path}")
endblock()

set_target_properties(leanops PROPERTIES EXPORT_NAME library)
set_target_properties(leanops_kept PROPERTIES EXPORT_NAME leanops)
install(TARGETS leanops leanops_kept EXPORT leanops_targets LIBRARY DESTINATION lib)
install(DIRECTORY include/leanops DESTINATION include)

configure_file(cmake/build_record.json.in leanops.json @ONLY ESCAPE_QUOTES)
install(FILES "${PROJECT_BINARY_DIR}/leanops.json" DESTINATION lib)

set(config_folder share/cmake/leanops)
block()
  if(LEANOPS_RELOCATABLE)
    set(LEANOPS_TORCH_ROOT "")
  endif()
  configure_file(cmake/leanopsConfig.cmake.in leanopsConfig.cmake @ONLY)
endblock()
# An app that was written for one release builds against every later one.
write_basic_package_version_file(leanopsConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(EXPORT leanops_targets NAMESPACE leanops:: FILE leanopsTargets.cmake DESTINATION ${config_folder})
install(FILES cmake/torch.cmake "${PROJECT_BINARY_DIR}/leanopsConfig.cmake"
              "${PROJECT_BINARY_DIR}/leanopsConfigVersion.cmake"
        DESTINATION ${config_folder})
