# Comes before project(), which answers a missing compiler with a page of text.

include("${CMAKE_CURRENT_LIST_DIR}/messages.cmake")

if(NOT CMAKE_CXX_COMPILER AND NOT DEFINED ENV{CXX} AND NOT CMAKE_TOOLCHAIN_FILE
   AND NOT DEFINED ENV{CMAKE_TOOLCHAIN_FILE})
  find_program(leanops_any_compiler NAMES c++ CC g++ clang++ icpx NO_CACHE)
  if(NOT leanops_any_compiler)
    leanops_stop("leanops needs a C++ compiler. Install g++ (Debian, Ubuntu) or gcc-c++ (Fedora), or set CXX.")
  endif()
endif()
