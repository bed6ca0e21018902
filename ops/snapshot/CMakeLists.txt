leanops_add_sources(
  SOURCES snapshot.cpp)
