#include "collectives/mpi/roll_call.h"

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "collectives/mpi/census.h"
#include "collectives/mpi/message.h"
#include "collectives/mpi/wire.h"
#include "device_thread/errors.h"

namespace pardev::internal::mpi {

RollCall::RollCall(const Census& census, Wire& wire, uint64_t round,
                   uint64_t number)
    : census_(census),
      round_(round),
      number_(number),
      answers_(census.processes()),
      unanswered_(census.processes() - 1) {
  answers_[census.index()].emplace();
  const MessagePtr question = wire.Compose(
      {.round = round, .number = number, .type = MessageType::kQuestion});
  for (int distance = 1; distance < wire.size(); ++distance) {
    wire.Send(wire.Ahead(distance), *question);
  }
}

void RollCall::Accept(const Message& answer) {
  const Message::Header& header = answer.header;
  if (header.round != round_ || header.number != number_ ||
      answers_[header.source]) {
    return;
  }
  answers_[header.source].emplace(answer.text());
  --unanswered_;
}

std::string RollCall::Result() const {
  std::vector<std::string> silent;
  std::vector<std::string> late;
  for (int process = 0; process < census_.processes(); ++process) {
    if (!answers_[process]) {
      silent.push_back(census_.Describe(process));
    } else if (!answers_[process]->empty()) {
      late.push_back(*answers_[process]);
    }
  }
  if (silent.size() > 1 && silent.size() + 1 == answers_.size()) {
    return absl::StrCat("all other processes, from which there is no answer; ",
                        census_.Describe(census_.index()), " may be cut off");
  }
  if (!silent.empty()) {
    return absl::StrCat(
        ListFirstFew(silent), ", from which there is no answer",
        late.empty() ? "" : ", and for ", ListFirstFew(late),
        "; such a process is stopped, cut off, or busy outside pardev");
  }
  if (late.empty()) {
    return "the network, since every process has arrived and answers; check "
           "the links between the hosts, or raise the timeout";
  }
  return absl::StrCat(ListFirstFew(late),
                      "; find what holds that rank up, or raise the timeout");
}

}  // namespace pardev::internal::mpi
