# Defines castwise::torch from the libtorch under `root`. find_package(Torch) is avoided: with the
# usual CUDA build of PyTorch, it fails on a machine that has no CUDA toolkit.
function(castwise_import_torch root)
  if(TARGET castwise::torch)
    return()
  endif()
  set(libraries "")
  foreach(name c10 torch_cpu)
    set(file "${root}/lib/${CMAKE_SHARED_LIBRARY_PREFIX}${name}${CMAKE_SHARED_LIBRARY_SUFFIX}")
    if(NOT EXISTS "${file}")
      message(FATAL_ERROR "castwise: ${file} is missing. Set CASTWISE_TORCH_ROOT to the folder "
                          "that holds libtorch's include/ and lib/.")
    endif()
    list(APPEND libraries "${file}")
  endforeach()
  add_library(castwise::torch INTERFACE IMPORTED)
  target_link_libraries(castwise::torch INTERFACE ${libraries})
  target_include_directories(castwise::torch INTERFACE
    "${root}/include" "${root}/include/torch/csrc/api/include")
  target_compile_features(castwise::torch INTERFACE cxx_std_20)
endfunction()

# Sets `result` to the version of the libtorch under `root`.
function(castwise_torch_version root result)
  file(STRINGS "${root}/include/torch/headeronly/version.h" lines
       REGEX "#define TORCH_VERSION_(MAJOR|MINOR|PATCH) ")
  string(REGEX MATCHALL "[0-9]+" parts "${lines}")
  list(JOIN parts "." version)
  set(${result} "${version}" PARENT_SCOPE)
endfunction()
