# The kernels' own source, compiled as C++ and run by the simulator. Of the library it needs only the reference.
file(GLOB own_sources CONFIGURE_DEPENDS *.cpp)
file(GLOB reference_sources CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/src/core/*.cpp
     ${PROJECT_SOURCE_DIR}/src/ops/*.cpp ${PROJECT_SOURCE_DIR}/src/backends/reference/*.cpp)
list(FILTER reference_sources EXCLUDE REGEX "/(digest[^/]*|ops)\\.cpp$")
list(FILTER cuda_host_sources EXCLUDE REGEX "/(gpu|slot_ring)\\.cpp$")
set_source_files_properties(${cuda_kernels} PROPERTIES LANGUAGE CXX)
# Sanitizers are for the kernels. These files run at each switch of lanes.
set_source_files_properties(block.cpp primitives.cpp shared_memory.cpp PROPERTIES
                            COMPILE_OPTIONS "-O2;-fno-sanitize=all;-U_GLIBCXX_ASSERTIONS")

add_executable(farspan_cuda_tests ${own_sources} ${cuda_kernels} ${cuda_host_sources} ${reference_sources})
target_include_directories(farspan_cuda_tests PRIVATE .. ${PROJECT_SOURCE_DIR}/include)
target_link_libraries(farspan_cuda_tests PRIVATE GTest::gmock_main)
farspan_use_internals(farspan_cuda_tests)

include(GoogleTest)
gtest_discover_tests(farspan_cuda_tests DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60)
