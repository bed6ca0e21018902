// Prints the compute capability of each GPU that CUDA shows this process, as in "80;90;". Unlike nvidia-smi, the
// driver follows CUDA_VISIBLE_DEVICES in all its forms.

#include <dlfcn.h>

#include <cstdio>

int main() {
  void* driver = dlopen("libcuda.so.1", RTLD_NOW);
  if (!driver) return 0;
  const auto init = reinterpret_cast<int (*)(unsigned)>(dlsym(driver, "cuInit"));
  const auto get_device = reinterpret_cast<int (*)(int*, int)>(dlsym(driver, "cuDeviceGet"));
  const auto get_attribute = reinterpret_cast<int (*)(int*, int, int)>(dlsym(driver, "cuDeviceGetAttribute"));
  if (!init || !get_device || !get_attribute || init(0) != 0) return 0;

  constexpr int kMajor = 75, kMinor = 76;  // CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_*
  for (int index = 0, device = 0; get_device(&device, index) == 0; ++index) {
    int major = 0, minor = 0;
    if (get_attribute(&major, kMajor, device) == 0 && get_attribute(&minor, kMinor, device) == 0) {
      std::printf("%d%d;", major, minor);
    }
  }
}
