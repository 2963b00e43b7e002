if(CMAKE_CROSSCOMPILING OR FARSPAN_BUNDLE)
  # No test library of the system links here. GoogleTest is built from its source, and these tests need no
  # RapidCheck.
  find_path(GOOGLETEST_SOURCE_DIR googlemock/CMakeLists.txt HINTS /usr/src/googletest REQUIRED)
  set(INSTALL_GTEST OFF)
  add_subdirectory(${GOOGLETEST_SOURCE_DIR} googletest EXCLUDE_FROM_ALL)
  file(GLOB_RECURSE test_sources CONFIGURE_DEPENDS backends/cpu/*_test.cpp engine/same_bits_test.cpp
       platform/thread_pool_test.cpp)
else()
  farspan_find(GTest "libgtest-dev libgmock-dev" CONFIG)
  farspan_find(rapidcheck librapidcheck-dev)
  file(GLOB_RECURSE test_sources CONFIGURE_DEPENDS *_test.cpp)
  list(FILTER test_sources EXCLUDE REGEX "/tests/backends/cuda/(simulator/)?[^/]*$")
  set(test_libraries rapidcheck)
endif()
if(FARSPAN_SANITIZE STREQUAL "thread")
  list(FILTER test_sources INCLUDE REGEX "/(tiers/[^/]*|thread_pool_test.cpp|step_loop_test.cpp)$")
endif()

function(farspan_use_gtest target)
  target_include_directories(${target} PRIVATE ${PROJECT_SOURCE_DIR}/tests ${PROJECT_SOURCE_DIR}/include)
  target_link_libraries(${target} PRIVATE GTest::gmock_main)
  farspan_use_internals(${target})
  # Compiling the tests takes far longer than running them.
  target_compile_options(${target} PRIVATE $<$<CONFIG:Release>:-O1>)
  farspan_group_by_folder(${target})
endfunction()

file(GLOB support_sources CONFIGURE_DEPENDS support/*.cpp)
add_library(farspan_test_support OBJECT ${support_sources})
farspan_use_gtest(farspan_test_support)
# support/disk_faults.cpp stands between the library and these calls.
target_link_options(farspan_test_support INTERFACE
                    LINKER:--wrap=open,--wrap=unlink,--wrap=ftruncate,--wrap=preadv,--wrap=pwritev)

# The tests of the CPU's kernels go into the stand-in's program too.
set(kernel_test_sources ${test_sources})
set(kernel_tests "/tests/(backends/cpu/[^/]*|engine/same_bits_test.cpp)$")
if(CMAKE_SYSTEM_PROCESSOR STREQUAL "x86_64" AND NOT FARSPAN_SANITIZE)
  list(FILTER kernel_test_sources INCLUDE REGEX ${kernel_tests})
  list(FILTER test_sources EXCLUDE REGEX ${kernel_tests})
  add_library(farspan_kernel_tests OBJECT ${kernel_test_sources})
  farspan_use_gtest(farspan_kernel_tests)
  list(APPEND test_libraries farspan_kernel_tests)
  add_subdirectory(backends/cpu/stand_in EXCLUDE_FROM_ALL)
endif()

add_executable(farspan_tests ${test_sources})
farspan_use_gtest(farspan_tests)
target_link_libraries(farspan_tests PRIVATE farspan_test_support farspan ${test_libraries})
if(TARGET farspan-worker AND NOT FARSPAN_SANITIZE STREQUAL "thread")
  add_dependencies(farspan_tests farspan-worker)
  set(worker $<TARGET_FILE:farspan-worker>)
endif()
set_property(SOURCE support/paths.cpp PROPERTY COMPILE_DEFINITIONS
             FARSPAN_TEST_DATA="${CMAKE_CURRENT_SOURCE_DIR}/data" FARSPAN_WORKER="${worker}")
add_test(NAME farspan_tests COMMAND farspan_tests)
set_tests_properties(farspan_tests PROPERTIES ENVIRONMENT RC_PARAMS=seed=1)

add_subdirectory(backends/cuda EXCLUDE_FROM_ALL)
