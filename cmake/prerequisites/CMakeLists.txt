# Looks for all that the build needs but torch. The Makefile runs it before it spends minutes on downloading that.
cmake_minimum_required(VERSION 3.25)
include(../compiler.cmake)
project(leanops_prerequisites LANGUAGES CXX)
include(../third_party.cmake)

# Read, so that CMake does not call them unused when the build's options are passed here too.
set(build_options "${LEANOPS_WITH_CUDA} ${LEANOPS_WERROR} ${Python_EXECUTABLE}")
