include(CMakePackageConfigHelpers)
set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/farspan)

install(TARGETS farspan EXPORT farspan-targets)
if(TARGET farspan-worker)
  install(TARGETS farspan-worker farspan-loopback LIBRARY DESTINATION ${CMAKE_INSTALL_BINDIR})
endif()
install(DIRECTORY include/farspan TYPE INCLUDE)
install(EXPORT farspan-targets NAMESPACE farspan:: DESTINATION ${package_dir})
write_basic_package_version_file(farspan-config-version.cmake COMPATIBILITY SameMinorVersion)
configure_file(cmake/farspan-config.cmake.in farspan-config.cmake @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/farspan-config.cmake ${PROJECT_BINARY_DIR}/farspan-config-version.cmake
        DESTINATION ${package_dir})
