# The library, its headers and its CMake package. The Python package has the same layout.
set_target_properties(castwise PROPERTIES INSTALL_RPATH "$ORIGIN/../../torch/lib;${torch_root}/lib")
if(SKBUILD_STATE STREQUAL "wheel")
  # A wheel may have been built beside a temporary PyTorch, in a folder that anyone could recreate.
  set_target_properties(castwise PROPERTIES INSTALL_RPATH "$ORIGIN/../../torch/lib")
endif()

include(CMakePackageConfigHelpers)
configure_file(cmake/castwiseConfig.cmake.in package/castwiseConfig.cmake @ONLY)
write_basic_package_version_file(package/castwiseConfigVersion.cmake COMPATIBILITY SameMajorVersion)

install(TARGETS castwise EXPORT castwiseTargets LIBRARY DESTINATION lib)
install(DIRECTORY include/ DESTINATION include)
install(EXPORT castwiseTargets NAMESPACE castwise:: DESTINATION lib/cmake/castwise)
install(DIRECTORY "${PROJECT_BINARY_DIR}/package/" DESTINATION lib/cmake/castwise)
install(FILES cmake/ImportTorch.cmake DESTINATION lib/cmake/castwise)
