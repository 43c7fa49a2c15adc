# Sets `result` to the folder that really holds the include/ and lib/ of the PyTorch at `root`. In a
# conda environment that is the prefix, and `root` has only links to the libraries.
function(castwise_torch_home root result)
  set(home "${root}")
  set(c10 "${root}/lib/${CMAKE_SHARED_LIBRARY_PREFIX}c10${CMAKE_SHARED_LIBRARY_SUFFIX}")
  if(NOT EXISTS "${root}/include/ATen" AND IS_SYMLINK "${c10}")
    file(REAL_PATH "${c10}" c10)
    get_filename_component(home "${c10}/../.." ABSOLUTE)
  endif()
  set(${result} "${home}" PARENT_SCOPE)
endfunction()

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
