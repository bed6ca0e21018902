leanops_add_sources(
  SOURCES op.cpp job.cpp cpu.cpp ../../autograd/norm.cpp
  CPU_KERNELS cpu/kernels.cpp
  CUDA cuda.cpp cuda/jobs.cpp
  CUDA_KERNELS cuda/backward.cu cuda/forward.cu)
