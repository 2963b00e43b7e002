# The kernels' tests with AVX-512 and AVX-VNNI emulated on AVX2. The program compiles those files of isa/ again,
# after instructions.h, so the linker has no need of the library's objects of the same names.
set(isa ${PROJECT_SOURCE_DIR}/src/backends/cpu/isa)
set(emulated ${isa}/avx512.cpp ${isa}/avx512bw.cpp ${isa}/avxvnni.cpp)
set_source_files_properties(${emulated} PROPERTIES
                            COMPILE_OPTIONS "-include;backends/cpu/stand_in/instructions.h;-Wno-psabi;-Wno-ignored-attributes;-Wno-uninitialized;-Wno-maybe-uninitialized")

add_executable(farspan_stand_in_tests processor.cpp ${emulated})
set_target_properties(farspan_stand_in_tests PROPERTIES UNITY_BUILD OFF EXPORT_COMPILE_COMMANDS OFF
                      RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
farspan_use_gtest(farspan_stand_in_tests)
target_link_libraries(farspan_stand_in_tests PRIVATE farspan_kernel_tests farspan_test_support farspan)
