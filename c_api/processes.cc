// Stores and groups of processes.

#include <algorithm>
#include <cstddef>
#include <memory>
#include <string>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "absl/time/time.h"
#include "c_api/boundary.h"
#include "c_api/handles.h"
#include "pardev/c/pardev.h"
#include "pardev/collectives/process_group.h"
#include "pardev/collectives/store.h"
#include "pardev/device_thread/status_macros.h"

struct pardev_store {  // NOLINT(readability-identifier-naming)
  std::unique_ptr<pardev::Store> store;
};

namespace pardev::internal::c {
namespace {

class TableStore final : public Store {
 public:
  explicit TableStore(const pardev_store_table& table) : table_(table) {}
  TableStore(const TableStore&) = delete;
  TableStore& operator=(const TableStore&) = delete;

  ~TableStore() override {
    if (table_.destroy != nullptr) table_.destroy(table_.context);
  }

  absl::Status Set(absl::string_view key, absl::string_view value) override {
    return Consume(table_.set(table_.context, std::string(key).c_str(),
                              value.data(), value.size()));
  }

  absl::StatusOr<std::string> Get(absl::string_view key,
                                  absl::Duration timeout) override {
    std::string value(1000, '\0');  // Enough for pardev's own.
    while (true) {
      size_t size = value.size();
      const absl::Status status = Consume(
          table_.get(table_.context, std::string(key).c_str(),
                     absl::ToDoubleSeconds(timeout), value.data(), &size));
      const bool fits = size <= value.size();
      if (fits || !absl::IsOutOfRange(status)) PARDEV_RETURN_IF_ERROR(status);
      value.resize(size);
      if (fits) return value;
    }
  }

 private:
  pardev_store_table table_;
};

Store& StoreFrom(pardev_store* store) { return *Need(store, "store")->store; }

}  // namespace

ProcessGroup ProcessesFrom(const pardev_processes* processes) {
  return processes == nullptr ? ProcessGroup() : processes->group;
}

extern "C" {

pardev_error* pardev_store_create(const pardev_store_table* table,
                                  pardev_store** store) {
  return Guard([&] {
    const pardev_store_table known = Read(Need(table, "table"), "table");
    Need(known.set, "set");
    Need(known.get, "get");
    Need(store, "store");
    *store = new pardev_store{std::make_unique<TableStore>(known)};
  });
}

pardev_error* pardev_store_create_in_folder(const char* folder,
                                            pardev_store** store) {
  return Guard([&] {
    Need(store, "store");
    *store = new pardev_store{Value(CreateFileStore(Need(folder, "folder")))};
  });
}

pardev_error* pardev_store_set(pardev_store* store, const char* key,
                               const void* value, size_t size) {
  return Guard([&] {
    const auto bytes = SpanOf(static_cast<const char*>(value), size, "value");
    return StoreFrom(store).Set(Need(key, "key"), {bytes.data(), size});
  });
}

pardev_error* pardev_store_get(pardev_store* store, const char* key,
                               double timeout, void* value, size_t* size) {
  return Guard([&] {
    const auto room =
        SpanOf(static_cast<char*>(value), *Need(size, "size"), "value");
    const std::string found = Value(StoreFrom(store).Get(
        Need(key, "key"), DurationFrom(timeout, "timeout")));
    Fit(found.size(), *size, "value");
    std::copy(found.begin(), found.end(), room.begin());
  });
}

void pardev_store_destroy(pardev_store* store) { delete store; }

pardev_error* pardev_processes_world(pardev_processes** processes) {
  return Guard([&] {
    Need(processes, "processes");
    *processes = new pardev_processes{Value(ProcessGroup::World())};
  });
}

pardev_error* pardev_processes_from_store(pardev_store* store, int index,
                                          int size, double timeout,
                                          pardev_processes** processes) {
  return Guard([&] {
    Need(processes, "processes");
    *processes = new pardev_processes{Value(ProcessGroup::FromStore(
        StoreFrom(store), index, size,
        TimeoutFrom(timeout).value_or(kDefaultTimeout)))};
  });
}

pardev_error* pardev_processes_from_mpi(int handle,
                                        pardev_processes** processes) {
  return Guard([&] {
    Need(processes, "processes");
    *processes =
        new pardev_processes{Value(ProcessGroup::FromMpiCommunicator(handle))};
  });
}

pardev_error* pardev_processes_get_info(const pardev_processes* processes,
                                        pardev_processes_info* info) {
  return Guard([&] {
    const ProcessGroup& group = Need(processes, "processes")->group;
    Write({.index = group.index(),
           .size = group.size(),
           .index_on_host = ProcessGroup::IndexOnHost()},
          info);
  });
}

void pardev_processes_destroy(pardev_processes* processes) { delete processes; }

}  // extern "C"
}  // namespace pardev::internal::c
