#include <iostream>
#include <map>
#include <string>

#include "benchmarks/harness.h"

int main(int argc, char** argv) {
  namespace benchmark = pardev::benchmark;
  const std::map<std::string, void (*)()> groups = {
      {"all_reduce", benchmark::BenchmarkAllReduce},
      {"cancel", benchmark::BenchmarkCancel},
      {"dispatch", benchmark::BenchmarkDispatch},
      {"scaling", benchmark::BenchmarkScaling}};
  if (argc != 2 || !groups.contains(argv[1])) {
    std::cerr << "Usage: pardev_bench all_reduce|cancel|dispatch|scaling\n"
                 "Prints lines of \"name bytes microseconds\".\n";
    return 2;
  }
  groups.at(argv[1])();
}
