#include "collectives/distributed/straggler_probe.h"

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "collectives/distributed/membership.h"
#include "collectives/distributed/message.h"
#include "collectives/distributed/transport.h"
#include "device_thread/errors.h"

namespace pardev::internal::distributed {

StragglerProbe::StragglerProbe(const Membership& membership,
                               Transport& transport, uint64_t round,
                               uint64_t number)
    : membership_(membership),
      round_(round),
      number_(number),
      answers_(membership.processes()),
      unanswered_(membership.processes() - 1) {
  answers_[membership.index()].emplace();
  const MessagePtr question = transport.Compose(
      {.round = round, .number = number, .type = MessageType::kQuestion});
  for (int distance = 1; distance < transport.size(); ++distance) {
    transport.Send(transport.Ahead(distance), transport.Copy(*question));
  }
}

void StragglerProbe::Accept(const Message& answer) {
  const Message::Header& header = answer.header;
  if (header.round != round_ || header.number != number_ ||
      answers_[header.source]) {
    return;
  }
  answers_[header.source].emplace(answer.text());
  --unanswered_;
}

std::vector<std::string> StragglerProbe::Silent() const {
  std::vector<std::string> silent;
  for (int process = 0; process < membership_.processes(); ++process) {
    if (!answers_[process]) silent.push_back(membership_.Describe(process));
  }
  return silent;
}

std::string StragglerProbe::Result() const {
  const std::vector<std::string> silent = Silent();
  std::vector<std::string> late;
  for (const std::optional<std::string>& answer : answers_) {
    if (answer && !answer->empty()) late.push_back(*answer);
  }
  if (silent.size() > 1 && silent.size() + 1 == answers_.size()) {
    return absl::StrCat("all other processes, from which there is no answer; ",
                        membership_.Describe(membership_.index()),
                        " may be cut off");
  }
  if (!silent.empty()) {
    return absl::StrCat(ListFirstFew(silent), ", from which there is no answer",
                        late.empty() ? "" : ", and for ", ListFirstFew(late),
                        "; such a process is stopped, cut off, or busy outside "
                        "pardev or in another group");
  }
  if (late.empty()) {
    return "the network, since every process has arrived and answers; check "
           "the links between the hosts, or raise the timeout";
  }
  return absl::StrCat(ListFirstFew(late),
                      "; find what holds that rank up, or raise the timeout");
}

}  // namespace pardev::internal::distributed
