cmake_minimum_required(VERSION 3.22)
project(farspan_examples LANGUAGES CXX)

if(NOT TARGET farspan::farspan)
  find_package(farspan 0.1 REQUIRED)
endif()

foreach(example attend generate)
  add_executable(${example} ${example}.cpp)
  target_link_libraries(${example} PRIVATE farspan::farspan)
endforeach()
