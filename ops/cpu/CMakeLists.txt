leanops_add_sources(
  SOURCES levels.cpp
  CPU_KERNELS kernels.cpp)
