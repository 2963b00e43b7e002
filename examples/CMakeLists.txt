cmake_minimum_required(VERSION 3.22)
project(farspan_examples LANGUAGES CXX)

if(NOT TARGET farspan::farspan)
  find_package(farspan 0.1 REQUIRED)
endif()

add_executable(generate generate.cpp)
target_link_libraries(generate PRIVATE farspan::farspan)
