farspan_find(GTest "libgtest-dev libgmock-dev" CONFIG)
farspan_find(rapidcheck librapidcheck-dev)

file(GLOB_RECURSE test_sources CONFIGURE_DEPENDS *_test.cpp support/*.cpp)
if(NOT test_sources)
  return()
endif()
add_executable(farspan_tests ${test_sources})
target_include_directories(farspan_tests PRIVATE .)
target_link_libraries(farspan_tests PRIVATE farspan GTest::gmock_main rapidcheck)
farspan_use_internals(farspan_tests)
# Compiling the tests takes far longer than running them.
target_compile_options(farspan_tests PRIVATE $<$<CONFIG:Release>:-O1>)

add_test(NAME farspan_tests COMMAND farspan_tests)
set_tests_properties(farspan_tests PROPERTIES ENVIRONMENT RC_PARAMS=seed=1)
