# Each library comes from the system if it is there, and is downloaded if not.

include(FetchContent)

find_package(OpenMP REQUIRED COMPONENTS CXX)

FetchContent_Declare(nlohmann_json SYSTEM
  URL https://github.com/nlohmann/json/releases/download/v3.12.0/json.tar.xz
  URL_HASH SHA256=42f6e95cad6ec532fd372391373363b62a14af6d771056dbfc86160e6dfff7aa
  FIND_PACKAGE_ARGS 3.10)
FetchContent_MakeAvailable(nlohmann_json)

if(LEANOPS_BUILD_TESTS)
  set(INSTALL_GTEST OFF)
  FetchContent_Declare(GTest SYSTEM
    URL https://github.com/google/googletest/releases/download/v1.17.0/googletest-1.17.0.tar.gz
    URL_HASH SHA256=65fab701d9829d38cb77c14acdc431d2108bfdbf8979e40eb8ae567edf10b27c
    FIND_PACKAGE_ARGS)
  FetchContent_MakeAvailable(GTest)
endif()
