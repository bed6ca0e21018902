target_sources(leanops PRIVATE
  "${PROJECT_SOURCE_DIR}/ops/value.cpp"
  "${PROJECT_SOURCE_DIR}/ops/value_json.cpp"
  "${PROJECT_SOURCE_DIR}/autograd/value.cpp")
