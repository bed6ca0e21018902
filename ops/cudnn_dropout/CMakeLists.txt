leanops_add_sources(
  SOURCES op.cpp saved_state.cpp state.cpp ../../autograd/cudnn_dropout.cpp
  CUDA cuda.cpp)
