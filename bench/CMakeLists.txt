# One program per source file, named bench_<file>.
file(GLOB programs CONFIGURE_DEPENDS *.cpp)
foreach(source ${programs})
  cmake_path(GET source STEM name)
  add_executable(bench_${name} ${source})
  target_link_libraries(bench_${name} PRIVATE farspan Threads::Threads)
  farspan_use_internals(bench_${name})
endforeach()

# The module through which gpu/ reaches the CUDA back end, beside the package that it goes with.
function(farspan_add_attention_module target library folder)
  nanobind_add_module(${target} NB_STATIC NB_SUPPRESS_WARNINGS gpu/attention_module.cpp)
  set_target_properties(${target} PROPERTIES OUTPUT_NAME bench_attention DEFINE_SYMBOL bench_attention_EXPORTS
                        EXCLUDE_FROM_ALL ON LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/${folder})
  target_link_libraries(${target} PRIVATE ${library})
  target_link_options(${target} PRIVATE LINKER:--exclude-libs,ALL)
  farspan_use_internals(${target})
endfunction()

if(TARGET _core_simulated)
  farspan_add_attention_module(bench_attention_simulated farspan_simulated simulated)
  if(FARSPAN_CUDA)
    farspan_add_attention_module(bench_attention farspan python)
    add_custom_target(gpu_check)
    add_dependencies(gpu_check _core bench_attention farspan_gpu_tests)
  endif()
endif()
