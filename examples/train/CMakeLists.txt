find_package(CLI11 CONFIG REQUIRED)
find_package(nlohmann_json CONFIG REQUIRED)

pardev_program(pardev_train
  SOURCES dataset.cc flags.cc main.cc model.cc report.cc trainer.cc
  LIBRARIES pardev::pardev absl::str_format CLI11::CLI11
            nlohmann_json::nlohmann_json)
install(TARGETS pardev_train)
