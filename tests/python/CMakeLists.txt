# The extension, linked against the double of CUDA for test_gpu.py and
# tensorflow/test_gpu_components.py.
add_library(pardev_core_on_double MODULE $<TARGET_OBJECTS:_core>)
target_link_libraries(pardev_core_on_double PRIVATE
  pardev_gpu_double pardev_host_kernels $<TARGET_PROPERTY:_core,LINK_LIBRARIES>)
# GNU ld would drop the double, which nothing before it calls.
target_link_options(pardev_core_on_double PRIVATE LINKER:--no-as-needed)
pardev_export_only(pardev_core_on_double ${PROJECT_SOURCE_DIR}/python/exports.map)
set_target_properties(pardev_core_on_double PROPERTIES PREFIX "" OUTPUT_NAME _core
  LINKER_LANGUAGE CXX)

# A plugin that gives TensorFlow the double's GPUs.
if(TARGET tensorflow_register_device AND PARDEV_NCCL_INCLUDE_DIR)
  set(example ${PROJECT_SOURCE_DIR}/examples/tensorflow_host)
  get_directory_property(root DIRECTORY ${example} DEFINITION root)
  get_directory_property(framework DIRECTORY ${example} DEFINITION framework)
  add_library(pardev_tensorflow_gpu_plugin MODULE tensorflow/gpu_plugin.cc)
  pardev_set_options(pardev_tensorflow_gpu_plugin)
  target_compile_options(pardev_tensorflow_gpu_plugin PRIVATE
    -idirafter${root}/include)
  target_link_libraries(pardev_tensorflow_gpu_plugin PRIVATE
    pardev_gpu_double ${framework})
endif()
