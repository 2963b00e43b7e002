# What our own targets compile with. The libraries are used as headers only, so users need none of them.
add_library(farspan_internals INTERFACE)
target_include_directories(farspan_internals INTERFACE ${PROJECT_SOURCE_DIR}/src)
target_include_directories(farspan_internals SYSTEM INTERFACE ${XXHASH_INCLUDE_DIR})
target_link_libraries(farspan_internals INTERFACE fmt::fmt-header-only nlohmann_json::nlohmann_json)
# The same-bits rule: every fused multiply-add is written out.
target_compile_options(farspan_internals INTERFACE -ffp-contract=off -fno-math-errno -Wall -Wextra)
# A unity build includes its sources by absolute paths. In __FILE__, those would keep checkouts from sharing ccache.
target_compile_options(farspan_internals INTERFACE
                       $<$<BOOL:$<TARGET_PROPERTY:UNITY_BUILD>>:-fmacro-prefix-map=${PROJECT_SOURCE_DIR}/=>)

if(FARSPAN_SANITIZE)
  set(sanitize -fsanitize=${FARSPAN_SANITIZE} -fno-sanitize-recover=all -fno-omit-frame-pointer)
  add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:${sanitize}>")
  add_compile_definitions($<$<COMPILE_LANGUAGE:CXX>:_GLIBCXX_ASSERTIONS>)
  add_link_options(-fsanitize=${FARSPAN_SANITIZE})
endif()

function(farspan_use_internals target)
  target_link_libraries(${target} PRIVATE $<BUILD_INTERFACE:farspan_internals>)
endfunction()

# A part of the library, which is compiled only if something links it.
function(farspan_add_objects target)
  add_library(${target} OBJECT EXCLUDE_FROM_ALL ${ARGN})
  target_include_directories(${target} PRIVATE ${PROJECT_SOURCE_DIR}/include)
  farspan_use_internals(${target})
endfunction()

# Under CMAKE_UNITY_BUILD, a folder is one translation unit. Most of the time goes to shared headers.
function(farspan_group_by_folder target)
  set_target_properties(${target} PROPERTIES UNITY_BUILD_MODE GROUP)
  get_target_property(sources ${target} SOURCES)
  foreach(source ${sources})
    cmake_path(ABSOLUTE_PATH source)
    cmake_path(GET source PARENT_PATH folder)
    cmake_path(RELATIVE_PATH folder BASE_DIRECTORY ${PROJECT_SOURCE_DIR})
    string(MAKE_C_IDENTIFIER ${folder} group)
    set_source_files_properties(${source} PROPERTIES UNITY_GROUP ${group})
  endforeach()
endfunction()
