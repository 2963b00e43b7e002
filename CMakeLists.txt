cmake_minimum_required(VERSION 3.22)
project(farspan VERSION 0.1.0 LANGUAGES CXX)

option(FARSPAN_TESTS "Build the C++ tests" OFF)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()

find_package(fmt REQUIRED)
find_package(nlohmann_json REQUIRED)
find_package(Threads REQUIRED)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS src/*.cpp)
add_library(farspan STATIC ${sources})
target_include_directories(farspan PUBLIC include src)
target_link_libraries(farspan PUBLIC fmt::fmt-header-only nlohmann_json::nlohmann_json Threads::Threads)
target_compile_definitions(farspan PRIVATE FARSPAN_VERSION="${PROJECT_VERSION}")
# The same bits: every fused multiply-add is written out.
target_compile_options(farspan PRIVATE -ffp-contract=off -fno-math-errno -Wall -Wextra)
