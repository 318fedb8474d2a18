# A user's project. scripts/check_package copies it out of the checkout.
cmake_minimum_required(VERSION 3.22)
project(pardev_user LANGUAGES CXX)

if(PARDEV_URL)
  include(FetchContent)
  FetchContent_Declare(pardev GIT_REPOSITORY ${PARDEV_URL} GIT_TAG ${PARDEV_COMMIT})
  FetchContent_MakeAvailable(pardev)
  add_library(only_public OBJECT only_public.cc)
  target_link_libraries(only_public PRIVATE pardev::pardev)
  file(WRITE only_public.cc [[
#if __has_include("device_thread/notifier.h") || __has_include("pardev/device_thread/notifier.h")
#error "a private header is exposed"
#endif
]])
else()
  find_package(pardev 0.1 REQUIRED)

  # No installed header may need one that was left out.
  get_target_property(include_dir pardev::device_thread INTERFACE_INCLUDE_DIRECTORIES)
  file(GLOB_RECURSE headers ${include_dir}/pardev/*.h)
  list(TRANSFORM headers REPLACE "(.+)" "#include \"\\1\"\n")
  file(WRITE ${PROJECT_BINARY_DIR}/headers.cc ${headers})
  add_library(headers OBJECT ${PROJECT_BINARY_DIR}/headers.cc)
  target_link_libraries(headers PRIVATE pardev::pardev)
endif()

add_executable(custom_device custom_device.cc)
target_link_libraries(custom_device PRIVATE pardev::pardev)

add_executable(only_collectives only_collectives.cc)
target_link_libraries(only_collectives PRIVATE pardev::collectives)
