#include <iostream>
#include <map>
#include <string>

#include "benchmarks/harness.h"

int main(int argc, char** argv) {
  namespace benchmark = pardev::benchmark;
  const std::map<std::string, void (*)()> groups = {
      {"all_reduce", benchmark::BenchmarkAllReduce},
      {"cancel", benchmark::BenchmarkCancel},
      {"crowded", benchmark::BenchmarkCrowded},
      {"dispatch", benchmark::BenchmarkDispatch},
      {"memory", benchmark::BenchmarkMemory},
      {"process_all_reduce", benchmark::BenchmarkProcessAllReduce},
      {"process_others", benchmark::BenchmarkProcessOthers},
      {"scaling", benchmark::BenchmarkScaling},
      {"tiny", benchmark::BenchmarkTiny},
      {"types", benchmark::BenchmarkTypes}};
  if (argc != 2 || !groups.contains(argv[1])) {
    std::cerr << "Usage: pardev_bench GROUP\n"
                 "Prints lines of \"name bytes figure\". The groups:";
    for (const auto& [name, run] : groups) std::cerr << ' ' << name;
    std::cerr << '\n';
    return 2;
  }
  groups.at(argv[1])();
}
