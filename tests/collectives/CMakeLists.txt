# Scalar answers to compare with. They are long loops over private memory, so
# they are optimized and not sanitized.
add_library(pardev_test_reference STATIC reference.cc)
pardev_set_options(pardev_test_reference)
target_link_libraries(pardev_test_reference PUBLIC pardev::collectives)
set_source_files_properties(reference.cc PROPERTIES
  COMPILE_OPTIONS "-O2;-ffp-contract=off;-fno-sanitize=all")

pardev_test(reduce_kernel_test
  SOURCES float16_test.cc reduce_kernel_test.cc
  LIBRARIES pardev_test_reference hwy::hwy)

# A back end's test program links this, and has a file that instantiates it.
pardev_test_suite(conformance_suite
  SOURCES conformance.cc conformance_sweeps.cc conformance_values.cc
  LIBRARIES pardev_test_reference)
string(COMPARE NOTEQUAL "${PARDEV_SANITIZER}" "" sanitized)
set_source_files_properties(conformance_values.cc PROPERTIES
  COMPILE_DEFINITIONS PARDEV_TESTS_ARE_SANITIZED=${sanitized})

pardev_test(shared_memory_conformance_test
  SOURCES shared_memory_conformance_test.cc LIBRARIES conformance_suite)

if(PARDEV_HAS_CUDA)
  pardev_gpu_test(cuda_backend_test
    SOURCES cuda_backend_test.cc LIBRARIES conformance_suite)
endif()
