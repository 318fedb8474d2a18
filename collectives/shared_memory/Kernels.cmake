target_sources(pardev_collectives PRIVATE shared_memory/reduce_kernel.cc)

# The integer loops need -O3 to be vectorized. Fused multiply-adds would make a
# result depend on the instruction set.
set(kernel_options -ffp-contract=off)
if(NOT PARDEV_SANITIZER)
  list(APPEND kernel_options $<$<NOT:$<CONFIG:Debug>>:-O3>)
endif()
set_source_files_properties(shared_memory/reduce_kernel.cc PROPERTIES
  COMPILE_OPTIONS "${kernel_options}")
