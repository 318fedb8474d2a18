# The tests link these objects too, against their double of CUDA.
add_library(pardev_train_objects OBJECT
  arrays.cc dataset.cc flags.cc labels.cc main.cc model.cc recovery.cc
  report.cc settings.cc signals.cc storage.cc trainer.cc)
pardev_set_options(pardev_train_objects)
target_sources(pardev_train_objects PRIVATE predict.cc sources.cc)
target_link_libraries(pardev_train_objects PUBLIC
  pardev::pardev absl::str_format CLI11::CLI11 nlohmann_json::nlohmann_json
  ZLIB::ZLIB)

pardev_program(pardev_train LIBRARIES pardev_train_objects)
if(NOT SKBUILD)
  install(TARGETS pardev_train)
endif()
