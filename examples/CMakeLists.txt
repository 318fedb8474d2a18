# Programs that use only the public API.

pardev_program(custom_device SOURCES custom_device.cc LIBRARIES pardev::pardev)
pardev_program(c_all_reduce SOURCES c/all_reduce.c LIBRARIES pardev::c Threads::Threads)
pardev_program(training_loop SOURCES training_loop.cc LIBRARIES pardev::pardev)

add_library(file_system_plugin MODULE file_system_plugin.c)
set_target_properties(file_system_plugin PROPERTIES C_STANDARD 11 C_EXTENSIONS OFF
  C_VISIBILITY_PRESET hidden)
target_include_directories(file_system_plugin PRIVATE ${PROJECT_SOURCE_DIR}/include)
target_compile_options(file_system_plugin PRIVATE -Wall -Wextra -pedantic
  $<$<BOOL:${PARDEV_WARNINGS_AS_ERRORS}>:-Werror>)

add_subdirectory(tensorflow_host)
