# An app outside our build. test_cmake.py builds it against each kind of installation.
cmake_minimum_required(VERSION 3.25)
project(consumer LANGUAGES CXX)

set(LEANOPS_SOURCE "" CACHE PATH "A copy of the source, to use in place of an installed package")

if(LEANOPS_SOURCE)
  add_subdirectory("${LEANOPS_SOURCE}" leanops)
else()
  find_package(leanops 0.1 REQUIRED)  # As an app that was written for the first release asks.
endif()

add_link_options(LINKER:--as-needed)

add_executable(call_dropout call_dropout.cpp)
target_link_libraries(call_dropout PRIVATE leanops::leanops)

# It is slow to compile, so one test builds it, for one installation.
add_executable(call_layers EXCLUDE_FROM_ALL call_layers.cpp)
target_link_libraries(call_layers PRIVATE leanops::leanops)

# The next three programs use no symbol of ours, so only our target keeps the library in them.
add_executable(run_package run_package.cpp)
target_link_libraries(run_package PRIVATE leanops::leanops)

add_library(replay_objects OBJECT replay.cpp)
target_link_libraries(replay_objects PRIVATE leanops::leanops)

add_executable(replay_direct replay_main.cpp $<TARGET_OBJECTS:replay_objects>)
target_link_libraries(replay_direct PRIVATE leanops::leanops)

add_library(replay STATIC $<TARGET_OBJECTS:replay_objects>)
target_link_libraries(replay PRIVATE leanops::leanops)
add_executable(replay_through_static replay_main.cpp)
target_link_libraries(replay_through_static PRIVATE replay)
