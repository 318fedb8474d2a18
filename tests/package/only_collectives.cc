#include "pardev/collectives/communicator.h"

int main() {
  const auto ranks = pardev::CreateSharedMemoryCommunicators(1);
  return ranks.ok() && ranks->front()->Barrier().ok() ? 0 : 1;
}
