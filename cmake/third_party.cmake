# Each library is the installed one if there is one, and is downloaded if not. A package index is asked first, since
# many machines reach nothing else.

include("${CMAKE_CURRENT_LIST_DIR}/downloads.cmake")
include("${CMAKE_CURRENT_LIST_DIR}/messages.cmake")
include("${CMAKE_CURRENT_LIST_DIR}/torch.cmake")

# Defines nlohmann_json::nlohmann_json.
function(leanops_provide_json)
  if(NOT TARGET nlohmann_json::nlohmann_json AND NOT FETCHCONTENT_SOURCE_DIR_NLOHMANN_JSON)
    find_package(nlohmann_json 3.10 QUIET)
  endif()
  if(TARGET nlohmann_json::nlohmann_json)
    return()
  endif()

  set(python python3)
  if(Python_EXECUTABLE)
    set(python "${Python_EXECUTABLE}")
  endif()
  leanops_python_package(installed "${python}" nlohmann_json)
  # At the top of the build, the path is the same for ccache whether or not we are a subdirectory.
  set(folder "${CMAKE_BINARY_DIR}/leanops_downloads/json")
  set(search nlohmann/json.hpp NO_CACHE NO_DEFAULT_PATH NO_CMAKE_FIND_ROOT_PATH PATH_SUFFIXES include PATHS
    ${FETCHCONTENT_SOURCE_DIR_NLOHMANN_JSON} ${installed} "${folder}/nlohmann_json" "${folder}/json" "${folder}/usr")
  find_path(leanops_json_headers ${search})
  if(NOT leanops_json_headers AND NOT FETCHCONTENT_FULLY_DISCONNECTED)
    leanops_fetch_wheel("${folder}" nlohmann-json==3.12.0
      5f6132720fb25d0d70bf0742f8397b49a540dcc193e7312a914f6aa49f054810)
    leanops_fetch_release("${folder}" nlohmann/json/releases/download/v3.12.0/json.tar.xz
      42f6e95cad6ec532fd372391373363b62a14af6d771056dbfc86160e6dfff7aa)
    leanops_fetch_deb("${folder}" nlohmann-json3-dev)
    find_path(leanops_json_headers ${search})
  endif()
  if(NOT leanops_json_headers)
    leanops_stop("leanops needs nlohmann/json, and could not download it. "
                 "Run `pip install nlohmann-json`, or install nlohmann-json3-dev (Debian, Ubuntu).")
  endif()
  add_library(nlohmann_json::nlohmann_json INTERFACE IMPORTED)
  target_include_directories(nlohmann_json::nlohmann_json INTERFACE "${leanops_json_headers}")
endfunction()

# Defines GTest::gtest_main.
function(leanops_provide_googletest)
  if(NOT TARGET GTest::gtest_main AND NOT FETCHCONTENT_SOURCE_DIR_GTEST)
    find_package(GTest QUIET)
  endif()
  if(TARGET GTest::gtest_main)
    return()
  endif()

  set(folder "${CMAKE_BINARY_DIR}/leanops_downloads/googletest")
  if(NOT FETCHCONTENT_SOURCE_DIR_GTEST AND NOT FETCHCONTENT_FULLY_DISCONNECTED)
    leanops_fetch_deb("${folder}" googletest)
    leanops_fetch_release("${folder}" google/googletest/releases/download/v1.17.0/googletest-1.17.0.tar.gz
      65fab701d9829d38cb77c14acdc431d2108bfdbf8979e40eb8ae567edf10b27c)
  endif()

  find_path(leanops_googletest_source src/gtest-all.cc NO_CACHE NO_DEFAULT_PATH NO_CMAKE_FIND_ROOT_PATH
    PATHS ${FETCHCONTENT_SOURCE_DIR_GTEST} "${folder}/usr/src/googletest" "${folder}/googletest-1.17.0"
    PATH_SUFFIXES googletest)
  set(source "${leanops_googletest_source}")
  if(NOT source)
    leanops_stop("leanops's C++ tests need GoogleTest, and could not download it. "
                 "Install libgtest-dev (Debian, Ubuntu), gtest-devel (Fedora) or gtest (conda-forge).")
  endif()
  # Not by its own CMake files, which in older releases CMake 4 refuses.
  find_package(Threads REQUIRED)
  add_library(leanops_googletest STATIC "${source}/src/gtest-all.cc" "${source}/src/gtest_main.cc")
  set_target_properties(leanops_googletest PROPERTIES UNITY_BUILD OFF)
  target_include_directories(leanops_googletest SYSTEM PUBLIC "${source}/include" PRIVATE "${source}")
  target_compile_features(leanops_googletest PUBLIC cxx_std_17)
  target_compile_options(leanops_googletest PRIVATE -O0)
  target_link_libraries(leanops_googletest PUBLIC Threads::Threads)
  add_library(GTest::gtest_main ALIAS leanops_googletest)
endfunction()

find_package(OpenMP QUIET COMPONENTS CXX)
if(NOT OpenMP_CXX_FOUND)
  leanops_stop("leanops needs OpenMP, which ${CMAKE_CXX_COMPILER} lacks. Install libomp-dev for Clang, or use g++.")
endif()

leanops_provide_json()
if(LEANOPS_BUILD_TESTS)
  leanops_provide_googletest()
endif()
