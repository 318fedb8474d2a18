set(kernel_sources cpu/conversion.cc cpu/elementwise.cc cpu/gemm.cc
    cpu/indexing.cc cpu/loops.cc cpu/matmul.cc cpu/random.cc cpu/reduction.cc
    cpu/training.cc cpu/training_loops.cc)

if(PARDEV_HAS_CUDA)
  set(gpu_sources cuda/cublas.cc cuda/gpu_device.cc cuda/gpu_support.cc
      cuda/late_errors.cc)
else()
  set(gpu_sources cuda/absent.cc)
endif()

pardev_library(eager
  SOURCES broadcast.cc builtin_ops.cc context.cc dense_tensor.cc device_name.cc
          eager_device.cc op_attributes.cc op_registry.cc ops.cc
          shape_functions.cc value_handlers.cc variable.cc variable_handlers.cc
          training/arguments.cc training/handlers.cc training/ops.cc
          ${kernel_sources} ${gpu_sources}
  PUBLIC pardev::parallel_device
  PRIVATE absl::algorithm_container absl::cleanup absl::int128 hwy::hwy
          pardev::cuda)

include(dlpack/DLPack.cmake)

if(PARDEV_HAS_CUDA)
  pardev_cuda_kernels(pardev_eager cuda/conversion.cu cuda/elementwise.cu
    cuda/indexing.cu cuda/reduction.cu cuda/training.cu)
endif()

target_include_directories(pardev_eager SYSTEM PRIVATE
  ${PARDEV_RANDOM123_INCLUDE_DIR})

# GCC vectorizes these loops only at -O3. Without contraction, a result does not
# depend on whether the processor has fused multiply-add.
set(kernel_options -ffp-contract=off)
if(NOT PARDEV_SANITIZER)
  list(APPEND kernel_options $<$<NOT:$<CONFIG:Debug>>:-O3 -fno-math-errno>)
endif()
set_source_files_properties(${kernel_sources} PROPERTIES
  COMPILE_OPTIONS "${kernel_options}")
