# Compiles the CPU kernels once for each instruction set, and lists the objects in
# CASTWISE_KERNEL_OBJECTS. They use nothing of PyTorch.
function(castwise_add_kernels isa)
  set(target castwise_kernels_${isa})
  add_library(${target} OBJECT "${PROJECT_SOURCE_DIR}/src/cpu/kernel/build.cpp")
  target_link_libraries(${target} PRIVATE castwise_options)
  target_compile_definitions(${target} PRIVATE CASTWISE_ISA=${isa})
  # Fusing is spelled out in the source, so that all readers of an operand give the same bits.
  target_compile_options(${target} PRIVATE -O3 -ffp-contract=off ${ARGN})
  set(CASTWISE_KERNEL_OBJECTS ${CASTWISE_KERNEL_OBJECTS} $<TARGET_OBJECTS:${target}> PARENT_SCOPE)
endfunction()

castwise_add_kernels(generic)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2_flags -mavx2 -mfma -mf16c)
  set(avx512_flags ${avx2_flags} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  castwise_add_kernels(avx2 ${avx2_flags})
  castwise_add_kernels(avx_vnni ${avx2_flags} -mavxvnni)
  castwise_add_kernels(avx512 ${avx512_flags})
  castwise_add_kernels(avx512_vnni ${avx512_flags} -mavx512vnni)
  castwise_add_kernels(avx512_bf16 ${avx512_flags} -mavx512bf16)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  castwise_add_kernels(neon -DCASTWISE_NEON)
endif()
