leanops_add_sources(
  SOURCES checks.cpp epilogue.cpp keys.cpp layout.cpp mask.cpp private_op.cpp python.cpp torch_internals.cpp)
