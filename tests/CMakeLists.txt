if(CMAKE_CROSSCOMPILING)
  # The host's test libraries do not link here. Debian ships GoogleTest's source, and these tests need
  # no RapidCheck.
  set(INSTALL_GTEST OFF)
  add_subdirectory(/usr/src/googletest googletest EXCLUDE_FROM_ALL)
  file(GLOB_RECURSE test_sources CONFIGURE_DEPENDS backends/*_test.cpp engine/same_bits_test.cpp support/*.cpp)
  set(test_libraries GTest::gmock_main)
else()
  farspan_find(GTest "libgtest-dev libgmock-dev" CONFIG)
  farspan_find(rapidcheck librapidcheck-dev)
  file(GLOB_RECURSE test_sources CONFIGURE_DEPENDS *_test.cpp support/*.cpp)
  set(test_libraries GTest::gmock_main rapidcheck)
endif()
list(FILTER test_sources EXCLUDE REGEX "/tests/cuda/[^/]*$")
if(FARSPAN_CUDA)
  add_subdirectory(cuda)
endif()
if(FARSPAN_SANITIZE STREQUAL "thread")
  list(FILTER test_sources INCLUDE REGEX "/(tiers|support)/[^/]*$")
endif()

add_executable(farspan_tests ${test_sources})
target_include_directories(farspan_tests PRIVATE .)
target_link_libraries(farspan_tests PRIVATE farspan ${test_libraries})
# support/disk_faults.cpp stands between the library and these calls.
target_link_options(farspan_tests PRIVATE
                    LINKER:--wrap=open,--wrap=unlink,--wrap=ftruncate,--wrap=preadv,--wrap=pwritev)
farspan_use_internals(farspan_tests)
# Compiling the tests takes far longer than running them.
target_compile_options(farspan_tests PRIVATE $<$<CONFIG:Release>:-O1>)
farspan_group_by_folder(farspan_tests)

add_test(NAME farspan_tests COMMAND farspan_tests)
set_tests_properties(farspan_tests PROPERTIES ENVIRONMENT RC_PARAMS=seed=1)
