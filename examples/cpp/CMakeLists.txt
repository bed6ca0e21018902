cmake_minimum_required(VERSION 3.25)
project(leanops_examples LANGUAGES CXX)

# A parent project may have leanops already.
if(NOT TARGET leanops::leanops)
  find_package(leanops REQUIRED)
endif()

add_executable(train train.cpp)
target_link_libraries(train PRIVATE leanops::leanops)

add_executable(serve serve.cpp)
target_link_libraries(serve PRIVATE leanops::leanops)

add_executable(embed embed.cpp)
target_link_libraries(embed PRIVATE leanops::leanops)
