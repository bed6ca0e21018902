cmake_minimum_required(VERSION 3.25)
project(leanops VERSION 0.1.0 LANGUAGES CXX)

option(LEANOPS_WITH_CUDA "Build the CUDA, cuDNN and cuBLAS back ends" ON)
option(LEANOPS_WERROR "Treat warnings as errors" OFF)

include(cmake/dependencies.cmake)

add_library(leanops SHARED)
add_library(leanops::leanops ALIAS leanops)

# What every part of the library compiles with.
add_library(leanops_settings INTERFACE)
target_include_directories(leanops_settings INTERFACE "${PROJECT_SOURCE_DIR}" "${PROJECT_SOURCE_DIR}/include")
target_compile_options(leanops_settings INTERFACE
  "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-fvisibility=hidden;-fvisibility-inlines-hidden>"
  "$<$<AND:$<COMPILE_LANGUAGE:CXX>,$<BOOL:${LEANOPS_WERROR}>>:-Werror>")

target_include_directories(leanops PUBLIC "$<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>")
target_link_libraries(leanops PUBLIC leanops::torch PRIVATE leanops_settings nlohmann_json::nlohmann_json)

foreach(folder IN ITEMS ops autograd torchscript nn)
  if(EXISTS "${PROJECT_SOURCE_DIR}/${folder}/CMakeLists.txt")
    add_subdirectory(${folder})
  endif()
endforeach()

install(TARGETS leanops LIBRARY DESTINATION lib)
